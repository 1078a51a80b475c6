// A group's messages between two members.
//
// Each message is announced by an envelope. Envelopes are matched to receives by sender and tag,
// in the order sent. A small message is its envelope's payload. Any other puts its length there,
// and waits for its receive.
#pragma once

#include <list>

#include "collectives/executor.h"

namespace allsum {

class PointToPoint {
 public:
  PointToPoint(Context& context, std::uint64_t group, std::span<const Rank> members);
  ~PointToPoint();

  // With no program, a message follows the route of control frames.
  void send(std::shared_ptr<Call> call, const Program* program);
  void post_receive(std::shared_ptr<Call> call);
  bool take_delivered(const std::shared_ptr<Call>& call);  // A small message that is already here.

  Placement place(std::uint32_t member, const Header& header);
  void receive(std::uint32_t member, Frame frame);
  bool advance();

  const std::optional<Fault>& mismatch() const { return mismatch_; }
  bool idle() const { return transfers_.empty() && posted_.empty(); }
  bool sending() const;
  std::vector<Call*> pending() const;
  std::uint64_t sent_to(std::uint32_t member) const;

  // Whether the call can never finish, given how many messages each member that left has sent us.
  bool stranded(const Call& call, const std::map<std::uint32_t, std::uint64_t>& left) const;

  void fail(const std::shared_ptr<const Fault>& fault);

 private:
  struct Envelope {
    std::uint32_t member;
    std::uint64_t bytes;  // Of the message.
    Frame frame;
  };
  struct Transfer final : Client {
    std::shared_ptr<Call> call;
    Program direct;
    std::optional<Executor> forest;
    bool passed = false;  // Its envelope has been written, or read.
    void frame_written(std::uint32_t, const Header&) override { passed = true; }
  };
  struct Correspondent {
    std::uint64_t sent = 0, received = 0;
    std::map<std::uint64_t, Envelope> early;  // Envelopes that overtook others on another lane.
  };

  static bool matches(const Call& call, std::uint32_t member, const Header& header);
  static bool agrees(const Call& call, const Header& header, std::uint64_t bytes);
  std::list<Envelope>::iterator unmatched_for(const Call& call);
  std::list<std::shared_ptr<Call>>::iterator posted_for(std::uint32_t member, const Header& header);
  Header stamp(const Call& call) const;
  Transfer* transfer_for(std::uint32_t member, const Header& header);
  Placement place_envelope(std::uint32_t member, const Header& header);
  void sort(Envelope envelope);
  void open(std::shared_ptr<Call> call, Envelope envelope);

  Context& context_;
  std::uint64_t group_;
  std::span<const Rank> ranks_;
  std::unordered_map<std::uint32_t, Correspondent> correspondents_;
  std::list<Transfer> transfers_;
  std::list<std::shared_ptr<Call>> posted_;
  std::list<Envelope> unmatched_;
  std::optional<Fault> mismatch_;
};

}  // namespace allsum
