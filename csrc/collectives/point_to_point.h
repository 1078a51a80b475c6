// A group's sends and receives.
//
// Each message is announced by an envelope. Envelopes are matched to receives by sender and tag,
// in the order sent. A small message is its envelope's payload. For any other, the envelope holds
// the length, and the data waits for the receive. No operation scans all pending messages.
// matching.h lists the kinds of send and receive.
#pragma once

#include <map>
#include <tuple>

#include "collectives/executor.h"

namespace allsum {

class PointToPoint final : Client {
 public:
  PointToPoint(Context& context, std::uint64_t group, std::span<const Rank> members);
  ~PointToPoint();

  // With no program, a message follows the route of control frames.
  void send(std::shared_ptr<Call> call, const Program* program);
  void post_receive(std::shared_ptr<Call> call);
  bool take_delivered(const std::shared_ptr<Call>& call);  // A small message that is already here.
  bool cancel(Call& call);  // Ends a receive that has not been matched. Returns whether it did.

  Placement place(std::uint32_t member, const Header& header);
  void receive(std::uint32_t member, Frame frame);
  bool advance();

  const std::optional<Fault>& mismatch() const { return mismatch_; }
  bool idle() const { return transfers_.empty() && posted_.empty(); }
  bool only_posted() const { return transfers_.empty() && timed_.empty(); }
  bool awaits_exact() const { return exact_posted_ > 0; }
  bool sending() const {
    return !transfers_.empty() && std::get<0>(transfers_.begin()->first) == Collective::kSend;
  }
  // Whether a member's envelopes up to that number are here, with the data of those matched.
  bool has_arrived(std::uint32_t member, std::uint64_t last) const;
  std::uint64_t sent_to(std::uint32_t member) const;

  // A message's time-out runs from its first wait. `timed` lists the pending ones that had one.
  void start_timeout(Call& call);
  void stop_timeout(Call& call);
  const std::vector<Call*>& timed() const { return timed_; }

  // A call that can never finish, or null. `left` has how many messages each member that has left
  // sent to this one.
  const Call* stranded(const std::map<std::uint32_t, std::uint64_t>& left) const;

  void fail(const std::shared_ptr<const Fault>& fault);

 private:
  struct Envelope {
    std::uint32_t member;
    std::uint64_t bytes;  // Of the message.
    Frame frame;
  };
  using TransferKey = std::tuple<Collective, std::uint32_t, std::uint64_t>;  // Peer, then number.
  using MatchKey = std::tuple<std::uint64_t, std::uint32_t, std::uint64_t>;  // Tag, member, order.
  using Posted = std::map<MatchKey, std::shared_ptr<Call>>;
  using Unmatched = std::map<MatchKey, Envelope>;

  // A message whose bytes are being sent or received.
  struct Transfer final : Client {
    Transfer(PointToPoint& messages, std::shared_ptr<Call> call)
        : messages(messages), call(std::move(call)) {
      owner = &messages;
    }
    void run(const Program& chosen);
    void envelope_passed();  // It has been written, or read.
    void check_done();
    void frame_written(std::uint32_t, const Header&) override { envelope_passed(); }

    PointToPoint& messages;
    std::shared_ptr<Call> call;
    Program direct;
    const Program* program = nullptr;  // The executor's.
    std::optional<Executor> executor;
    std::size_t buffered_bytes = 0;  // What it counts towards `buffered_bytes_`.
    bool passed = false, done = false;
    Transfer* next_done = nullptr;
  };
  struct Peer {
    std::uint64_t sent = 0, received = 0;
    std::uint64_t first_cut_short = UINT64_MAX;  // Of its messages, by the group's failure.
    std::size_t posted = 0;                      // Unmatched exact receives that name it.
    std::map<std::uint64_t, Envelope> early;     // Envelopes that overtook others on another lane.
  };

  Unmatched::iterator unmatched_for(const Call& call);
  void note_tag(const MatchKey& key);
  Envelope take(Unmatched::iterator entry);
  Posted::iterator posted_for(std::uint32_t member, const Header& header);
  void post(std::shared_ptr<Call> call);
  void unpost(Posted::iterator entry);
  Header stamp(const Call& call) const;
  void note_sent(const Transfer& transfer);
  Transfer& add_transfer(std::shared_ptr<Call> call);
  Transfer* transfer_for(std::uint32_t member, const Header& header);
  Placement place_envelope(std::uint32_t member, const Header& header);
  void match(Envelope envelope);
  void open(const std::shared_ptr<Call>& call, Envelope envelope);
  void answer_probe(Call& call, const Envelope& envelope);
  void finish(Call& call);
  std::uint64_t received_from(std::uint32_t member) const;
  const Call* unfinished_send_to(std::uint32_t member) const;
  const Call* unmatched_receive_from(std::uint32_t member) const;

  Context& context_;
  std::uint64_t group_;
  std::span<const Rank> ranks_;
  std::uint32_t member_;
  std::unordered_map<std::uint32_t, Peer> peers_;  // Also has kAnyMember, for its `posted`.
  std::map<TransferKey, Transfer> transfers_;      // Sends sort first.
  Transfer* done_ = nullptr;                       // The list of those that `advance` is to finish.
  Posted posted_;
  std::size_t exact_posted_ = 0;  // The sum of the peers' `posted`.
  Unmatched unmatched_;
  // The tags of `unmatched_`, filed under kAnyTag. It is made for the first receive of any tag.
  std::optional<std::map<MatchKey, std::uint64_t>> unmatched_tags_;
  std::size_t buffered_bytes_ = 0;  // Copies of small sends that have returned, but not left.
  std::uint64_t order_ = 0;
  std::vector<Call*> timed_;
  std::optional<Fault> mismatch_;
};

}  // namespace allsum
