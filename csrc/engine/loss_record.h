// The faults that may have lost data of this rank's. Closing raises for those that the user has not
// been told of by an error. A call that fails tells nobody until its error is asked for.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "faults/fault.h"

namespace allsum {

class LossRecord {
 public:
  using Telling = std::uint64_t;  // Counts the errors that the user has had.

  void note_death(Rank rank) { dead_.try_emplace(rank, kNever); }
  void note_lane(Fault fault);  // It may have held data of any group.
  void note_messages(std::uint64_t group, const Fault& fault) {
    messages_.try_emplace(group, fault);
  }
  void note_failure(std::uint64_t group) { failed_.insert(group); }
  void note_told(std::uint64_t group, const Fault& fault);
  void forget();  // Recovery allows for all of them.

  bool is_dead(Rank rank) const { return dead_.contains(rank); }
  bool was_told_of(std::uint64_t group) const { return groups_.contains(group); }
  Telling tellings() const { return tellings_; }
  // A loss among `ranks` that none of the first `tellings` errors covers. It then counts as told.
  // With `group`, the messages of other groups are left for those.
  std::optional<Fault> take(Telling tellings, const std::set<Rank>& ranks,
                            std::optional<std::uint64_t> group);

 private:
  static constexpr Telling kNever = UINT64_MAX;

  struct LaneLoss {
    Fault fault;
    Telling told;
  };

  Telling told_of(std::uint64_t group, const Fault& fault) const;
  void tell_of_lanes();

  Telling tellings_ = 0;
  // When the user was first told: of any lost link, of each death, and of each group's failure.
  Telling link_ = kNever;
  std::map<Rank, Telling> dead_;
  std::map<std::uint64_t, Telling> groups_;
  // The groups that failed since the last recovery. An older error says nothing of today's lanes.
  std::set<std::uint64_t> failed_;
  std::vector<LaneLoss> lanes_;
  std::map<std::uint64_t, Fault> messages_;  // The first that cost each group any.
};

}  // namespace allsum
