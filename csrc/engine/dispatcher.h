// Passes what arrives to the group or the watch that it is for, and advances the busy groups.
// It has no thread and no lock of its own: the engine supplies both.
#pragma once

#include "engine/group.h"

namespace allsum {

class Dispatcher final : Router::Listener, FailureDetector::Listener {
 public:
  Dispatcher(Rank rank, Rank size, std::size_t credit_bytes);

  Context context;
  FailureDetector detector;

  void set_routes(std::vector<Route> routes, bool relaying);
  std::shared_ptr<Group> open(GroupSpec spec);
  void close(Group& group);
  void close_all();
  void announce_closing();
  void enlist(Group& group);  // After anything that may have given it work.

  bool advance();  // Everything that needs no poll of the descriptors; returns whether it worked.
  void tick(Time now);
  void set_groups_asleep(bool asleep);
  bool settled() const;  // Only receives are pending.
  bool busy() const { return !busy_.empty(); }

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
  void lane_lost(const Lane& lane, const std::string& reason) override;
  void job_fault(const Fault& fault) override;
  void group_fault(std::uint64_t group, const Fault& fault) override;
  Status status() const override;

  Group* find(std::uint64_t id) const;

  std::unordered_map<std::uint64_t, std::shared_ptr<Group>> groups_;
  std::vector<Group*> busy_;
  std::unordered_map<std::uint64_t, Backlog> backlogs_;
  std::set<std::uint64_t> closed_;  // The most recent: frames for them may still come.
  std::deque<std::uint64_t> closed_order_;
  Time next_lane_check_;
};

}  // namespace allsum
