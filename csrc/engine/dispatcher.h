// Passes what arrives to its group or to the failure detector, and advances the busy groups.
// It has no thread and no lock of its own: the engine supplies both.
//
// An exception in this work, such as running out of memory, may have lost frames of any group. So
// the rank then leaves the job: it tells the others why, and all its calls end with that fault.
#pragma once

#include "engine/group.h"
#include "links/link_watch.h"

namespace allsum {

class Dispatcher final : Router::Listener, FailureDetector::Listener {
 public:
  Dispatcher(Rank rank, Rank size, std::size_t credit_bytes);

  Context context;
  FailureDetector detector;
  LinkWatch link_watch{context};

  void set_routes(std::vector<Route> routes, bool relaying);
  std::shared_ptr<Group> open(GroupSpec spec);
  void close(Group& group);
  void announce_closing();    // Closes every group, and tells the other ranks.
  void shut_down();           // Frees the lanes and the memory.
  void enlist(Group& group);  // After anything that may have given it work.

  bool advance(bool poll);  // Makes a system call only if `poll`. Returns whether it did any work.
  void tick(Time now);
  void leave_job(const std::exception& error) noexcept;
  void set_groups_asleep(bool asleep);
  bool only_receives_pending() const;
  // Whether a thread should be at work. MPI's receives can wait until their caller looks at them.
  bool busy() const {
    return std::ranges::any_of(
        busy_, [](Group* group) { return !group->dormant() || group->messages().awaits_exact(); });
  }
  std::size_t open_groups() const { return groups_.size(); }
  bool is_shut_down() const { return shut_down_; }

  // Those of `peers` that are still worth waiting for, and lack what we sent. See Router.
  std::vector<Rank> undelivered(std::span<const Rank> peers, bool all_bytes);
  std::vector<Rank> unconfirmed(std::span<const Rank> peers) const;  // Likewise. See Receipts.

 private:
  // What came for a group before this rank made it.
  struct Backlog {
    std::vector<Frame> frames;
    std::optional<Fd> memory;
  };

  Placement place(const Header& header) override;
  void receive(Frame frame) override;
  void receive_memory(std::uint64_t name, Fd memory) override;
  void lane_ended(const Lane& lane) override;
  void lane_interrupted(const Lane& lane) override { detector.report_ended(lane); }
  void lane_abandoned(const Lane& lane) override;
  void lane_lost(LaneId lane, const std::string& why) override { detector.report_lost(lane, why); }
  void job_fault(const Fault& fault, Time noticed) override;
  void group_fault(std::uint64_t group, const Fault& fault) override;
  Status status(const std::set<std::uint64_t>& asked) const override;

  Group* find(std::uint64_t id) const;
  void set_aside_dormant_groups();
  std::vector<Rank> worth_awaiting(std::span<const Rank> peers, const std::set<Rank>& late) const;
  bool has_messages(Receipts::Channel channel, std::uint64_t last) const;
  void send_receipts();
  void note_lost_messages(Rank peer);
  bool may_have_lost_data(const Fault& lost_lane) const;
  template <class Work>
  bool guarded(Work work);

  std::unordered_map<std::uint64_t, std::shared_ptr<Group>> groups_;
  std::vector<Group*> busy_;
  std::unordered_map<std::uint64_t, Backlog> backlogs_;
  std::set<std::uint64_t> closed_;  // The most recent: frames for them may still come.
  std::deque<std::uint64_t> closed_order_;
  std::vector<std::uint64_t> groups_left_;  // By rank: how many of its groups we have closed.
  std::set<Rank> timed_out_;        // Ranks that a time-out has named since the last recovery.
  std::uint64_t seen_version_ = 0;  // After a change, groups set aside may have calls to fail.
  bool shut_down_ = false;
};

}  // namespace allsum
