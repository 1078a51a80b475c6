// Runs one call's program as dataflow.
//
// Each tree carries a slice of the buffer, in chunks. A chunk moves on as soon as its inputs are
// here. Each edge is a stream, and its receiver gives credit for it: all of it at once where the
// bytes go straight to the output, and a sliding window where they wait in scratch memory for their
// siblings. A window is never under two chunks, so every tree can always move.
//
// TCP shares a port evenly, whatever the plan needs. So that a light tree cannot crowd out a heavy
// one, inputs leave at most a few laps ahead of the slowest stream that this rank receives. A chunk
// waits only for the same chunk of its own tree, so the hindmost of the whole group can always
// move.
//
// Short slices whose edges have one route and step travel together, in a parcel: a frame that
// lists their streams and then holds their bytes. It needs the credit of the first of them.
#pragma once

#include <list>
#include <map>

#include "collectives/program.h"
#include "engine/context.h"

namespace allsum {

class Executor final : Client {
 public:
  // `stamp` names the call on each frame. The program must fit the call, and both must outlive
  // this.
  Executor(Context& context, const Program& program, const Call& call, const Header& stamp);
  Executor(const Executor&) = delete;
  ~Executor();

  // Frames that do not fit are ignored: the signature check will report why.
  Placement place(const Header& header);
  void receive(Frame frame);

  bool advance();  // Does some of the copying that needs no peer; false if there is none left.
  bool done() const { return remaining_ == 0; }

 private:
  struct Inflow {
    Rank source;
    std::uint32_t slice;
    bool partial;         // From a child, to be added.
    std::size_t arrived;  // For results: everything before this offset is here...
    std::map<std::size_t, std::size_t> ahead{};  // ...and so are these ranges.
    std::map<std::size_t, Block> held{};         // For partial sums: chunks by offset.
    std::size_t granted = 0, window = 0;
  };
  struct Outflow {
    const Program::Edge* edge;
    std::uint32_t slice;
    const View* view;  // Null if it sends `partials`.
    std::size_t next, ready;
    bool paced;  // It sends an input.
    std::list<Block> partials{};
    std::size_t credit = 0;
    bool queued = false;             // Only one frame at a time waits in the router.
    std::uint32_t queued_eager = 0;  // Its length, if it is on the eager allowance.
    bool asked = false;
    std::optional<std::uint32_t> parcel{};
  };
  struct Parcel {
    std::vector<std::uint32_t> outflows{};  // None once it is sent.
    std::size_t bytes = 0, ready = 0;       // So many of the first outflows are known to be ready.
  };
  struct Slice {
    const View *input, *output;
    std::size_t begin, end;
    std::size_t reduced;  // Or copied, at a root with no children.
    std::uint32_t first_child, children, own_place;
    std::uint32_t divisor;
    std::optional<std::uint32_t> parent;
    std::uint32_t first_follower, followers;

    std::uint32_t lap_at(std::size_t offset) const { return lap_of(offset - begin, end - begin); }
  };

  void frame_picked(std::uint32_t outflow) override;
  void frame_written(std::uint32_t, const Header& header) override { remaining_ -= header.length; }

  void add(const Program::Node& node);
  void open_streams();
  void form_parcels();
  Inflow* inflow_for(const Header& header);
  bool expects(const Inflow& inflow, const Header& header) const;
  void receive_data(Frame frame);
  void receive_parcel(const Frame& parcel);
  void receive_credit(const Header& header);
  void reduce(Slice& slice);
  void count_laps();
  void publish(const Slice& slice, std::size_t ready);
  void slide_windows(const Slice& slice, std::size_t consumed);
  void grant(std::uint32_t stream, std::size_t limit);
  void pump(std::uint32_t outflow);
  void pump_parcel(Parcel& parcel);
  bool may_send(Outflow& out, Header& header);
  void queue(std::uint32_t outflow, Frame frame);

  Context& context_;
  const Call& call_;
  Header stamp_;
  bool eager_;  // A message's stream has no eager start: its receiver may not have matched it.
  std::size_t chunk_;
  std::uint32_t lead_;
  std::uint32_t lap_ = 0;   // Every inflow has reached this one...
  std::size_t beyond_ = 0;  // ...and so many of the first are past it.

  std::size_t borrowed_ = 0;
  std::size_t remaining_ = 0;  // Bytes to receive, write and copy.
  std::vector<Slice> slices_;
  std::vector<Inflow> inflows_;
  std::vector<Outflow> outflows_;
  std::vector<Parcel> parcels_;
  std::multimap<std::pair<Rank, std::uint32_t>, std::uint32_t> outflows_by_stream_;
  std::vector<std::uint32_t> to_copy_;
  std::vector<const std::byte*> operands_;
};

}  // namespace allsum
