// The calls of one communicator. Collectives run one at a time, in the order made; messages run
// beside them. The first fault ends all of them, and every later one.
#pragma once

#include "collectives/algorithm.h"
#include "collectives/point_to_point.h"
#include "faults/failure_detector.h"

namespace allsum {

struct GroupSpec {
  std::uint64_t id = 0;
  std::vector<Rank> members;
  std::vector<Rank> needed;  // The members, and all that may relay for them.
  std::set<LaneId> avoided;  // Lanes that were known to be lost when the group was planned.
  std::optional<CheckSchedule> schedule;  // None if the members share a machine.
};

class Group {
 public:
  Group(Context& context, FailureDetector& detector, GroupSpec spec);

  // These never change, and need no lock.
  const GroupSpec& spec() const { return spec_; }
  Rank rank() const { return spec_.members[member_]; }
  std::uint32_t member() const { return member_; }
  std::uint32_t size() const { return spec_.members.size(); }
  bool spans_hosts() const { return spec_.schedule.has_value(); }
  bool needs_own_plan(const Call& call) const;

  void submit(std::shared_ptr<Call> call);
  // Call it when a thread waits for the call. A receive may be posted long before its message is
  // due, so a message's time-out starts only then.
  void start_timeout(Call& call);
  bool claim_program(std::uint32_t key) { return programs_.claimed.insert(key).second; }
  PointToPoint& messages() { return *messages_; }
  bool has_messages(Rank sender, std::uint64_t last) const;  // See PointToPoint::has_arrived.
  void hand_out(std::uint32_t member, std::uint32_t key, Bytes program);

  Placement place(const Header& header);
  void receive(Frame frame);
  void receive_memory(const Fd& memory);

  bool advance();
  void tick(Time now);
  void set_asleep(bool asleep);
  bool idle() const { return calls_.empty() && messages_->idle(); }
  // At most, receives are posted that nobody waits for. Only a frame or a fault can give it work.
  bool dormant() const { return calls_.empty() && !fault_ && messages_->only_posted(); }
  bool only_receives_pending() const { return calls_.empty() && !messages_->sending(); }

  // Fails for a fault that the others know of already. A call that may still finish gets until
  // `kGrace` after it was `noticed`. `fail_if_affected` ignores faults of ranks that the group does
  // not need.
  void fail(Fault fault, Time noticed = Clock::now());
  void fail_if_affected(const Fault& fault, Time noticed = Clock::now());
  void abort(Fault fault);  // Ends every call at once, and tells the others.
  void abort(const std::string& reason) { abort(aborted(rank(), reason)); }
  void leave();  // After this, the group holds nothing of the engine's.

  GroupStatus status() const;
  const std::shared_ptr<const Fault>& fault() const { return fault_; }
  std::uint64_t completed() const { return user_calls_finished_; }
  std::vector<Rank> departed() const;

  bool listed = false;  // The engine is advancing it.

 private:
  Call* current() const { return running_ ? calls_.front().get() : nullptr; }
  template <class Action>
  bool guarded(Action action);
  void start();
  Progress advance_algorithms();
  void replay_early();
  void stop();
  void finish_current();
  void receive_for_call(Frame frame);
  void receive_program(const Frame& frame);
  void discard_early();

  void report_mismatch();
  void conclude_mismatch(Time now);
  void check_departures();
  void watch_time(Call& call, Time now);
  GroupStatus status_of(const Call& call) const;
  std::string name(const Call& call) const;
  void raise(Fault fault, const Call* call);
  void end_calls();

  Context& context_;
  FailureDetector& detector_;
  const GroupSpec spec_;
  std::unordered_map<Rank, std::uint32_t> member_of_;
  std::uint32_t member_;

  std::deque<std::shared_ptr<Call>> calls_;
  bool running_ = false;  // The first of `calls_` has begun.
  std::uint64_t submitted_ = 0, finished_ = 0, user_calls_finished_ = 0;
  ProgramStore programs_;
  std::vector<std::unique_ptr<Algorithm>> algorithms_;
  std::vector<Algorithm*> active_;  // Those in the running call. The last one moves the data.
  std::optional<PointToPoint> messages_;
  std::vector<Frame> early_;  // Frames that arrived before their call, or its program.

  // By member: how many collectives those that left had finished, and messages they had sent us.
  std::map<std::uint32_t, std::uint64_t> left_after_, left_messages_;
  std::uint64_t mismatched_call_ = 0;
  std::map<Rank, std::pair<std::string, std::string>> sides_;  // Each call and its label.
  std::optional<Time> mismatched_since_;
  std::shared_ptr<const Fault> fault_;
  Time grace_until_;
  Time messages_due_ = Time::max();  // No message's time-out needs attention before this.
};

}  // namespace allsum
