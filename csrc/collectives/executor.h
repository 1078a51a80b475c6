// Runs one call's program as dataflow.
//
// Each tree carries a slice of the buffer, in chunks. A chunk is sent on as soon as its operands
// have arrived. Each tree edge is a stream, and its receiver grants credit for it: for all of it if
// the bytes go straight to the output, and for a sliding window if they wait in scratch memory to
// be added. A window is at least two chunks, so every tree can always make progress.
//
// TCP shares a link evenly among streams, whatever the plan needs. So a rank sends its inputs at
// most `lead_` progress steps ahead of its slowest incoming stream. The slowest stream of the whole
// group is never throttled, so this cannot deadlock.
//
// Short slices whose edges are in one batch are coalesced into one frame, which lists their streams
// and then holds their bytes. It needs the credit of the first of them.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "collectives/program.h"
#include "engine/context.h"

namespace allsum {

class Executor final : public Client {
 public:
  // `stamp` names the call in each frame. The program must fit the call, and both must outlive
  // the executor.
  Executor(Context& context, const Program& program, const Call& call, const Header& stamp);
  ~Executor();

  // Not in the constructor, so that an exception cannot leave queued frames without their owner.
  void start();

  // Frames that do not fit are ignored: the consistency check will report why.
  Placement place(const Header& header);
  void receive(Frame frame);

  bool copy_locally();  // Does some of the copying that needs no peer; false if there is none left.
  bool done() const { return remaining_ == 0; }

  std::function<void()> on_written;  // Optional. Called when writing a frame has made it done.

 private:
  struct PartialSum {
    Block block;
    std::uint8_t scale;
  };
  struct Inflow {
    Rank source;
    std::uint32_t slice;
    bool partial;         // From a child, to be added.
    std::size_t arrived;  // For results: everything before this offset is here...
    std::map<std::size_t, std::size_t> ahead{};  // ...and so are these ranges.
    std::map<std::size_t, PartialSum> held{};    // For partial sums: chunks by offset.
    std::size_t granted = 0, window = 0;
  };
  struct Outflow {
    const Program::Edge* edge;
    std::uint32_t slice;
    const View* view;  // Null if it sends `partials`.
    std::size_t next, ready;
    bool paced;  // It sends an input.
    std::list<PartialSum> partials{};
    std::size_t credit = 0;
    bool queued = false;             // Only one frame at a time waits in the router.
    std::uint32_t queued_eager = 0;  // Its length, if it is on the eager allowance.
    bool asked = false;
    std::optional<std::uint32_t> batch{};
  };
  struct Batch {
    std::vector<std::uint32_t> outflows{};  // None once it is sent.
    std::size_t bytes = 0, ready = 0;  // This many of the first outflows are known to be ready.
  };
  struct Slice {
    const View *input, *output;
    std::size_t begin, end;
    std::size_t reduced;  // Or copied, at a root with no children.
    std::uint32_t first_child, children, input_position;
    bool completes;  // The sum is complete here.
    std::optional<std::uint32_t> parent;
    std::uint32_t first_bcast, bcast_children;

    std::uint32_t progress_at(std::size_t offset) const {
      return progress_of(offset - begin, end - begin);
    }
  };

  void frame_picked(std::uint32_t outflow) override;
  void frame_written(std::uint32_t, const Header& header) override;

  void add_slice(const Program::Node& node);
  void open_streams();
  void form_batches();
  Inflow* inflow_for(const Header& header);
  bool expects(const Inflow& inflow, const Header& header) const;
  void receive_data(Frame frame);
  void receive_batch(const Frame& batch);
  void receive_credit(const Header& header);
  void reduce(Slice& slice);
  void update_progress();
  void publish(const Slice& slice, std::size_t ready);
  void slide_windows(const Slice& slice, std::size_t consumed);
  void grant(std::uint32_t stream, std::size_t limit);
  void try_send(std::uint32_t outflow);
  void send_batch(Batch& batch);
  bool may_send(Outflow& out, Header& header);
  void queue(std::uint32_t outflow, Frame frame);

  Context& context_;
  const Call& call_;
  Header stamp_;
  bool eager_;  // A message's stream has no eager start: its receiver may not have matched it.
  std::size_t chunk_;
  std::uint32_t lead_;
  std::uint32_t progress_ = 0;  // Every inflow has reached this step.
  std::size_t past_ = 0;        // This many of the first inflows are known to be past it.

  std::size_t borrowed_ = 0;
  std::size_t remaining_ = 0;  // Bytes to receive, write and copy.
  std::vector<Slice> slices_;
  std::vector<Inflow> inflows_;
  std::vector<Outflow> outflows_;
  std::vector<Batch> batches_;
  std::multimap<std::pair<Rank, std::uint32_t>, std::uint32_t> outflows_by_stream_;
  std::vector<std::uint32_t> to_copy_;
  std::vector<const std::byte*> operands_;
  std::vector<std::uint8_t> scales_;  // Of the operands.
};

}  // namespace allsum
