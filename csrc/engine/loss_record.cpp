#include "engine/loss_record.h"

#include <algorithm>

namespace allsum {

using Cause = Fault::Cause;

// An error for a lost link also speaks for the link's other lanes, which will follow.
void LossRecord::note_lane(Fault fault) { lanes_.push_back({std::move(fault), link_}); }

void LossRecord::note_told(std::uint64_t group, const Fault& fault) {
  groups_.try_emplace(group, ++tellings_);
  const bool is_current = failed_.contains(group);
  if (fault.cause == Cause::kLinkLost) {
    if (!is_current) return;
    link_ = std::min(link_, tellings_);
    return tell_of_lanes();
  }
  if (fault.cause == Cause::kMismatch) return;
  for (Rank rank : fault.ranks) {
    if (!is_dead(rank)) continue;
    dead_[rank] = std::min(dead_[rank], tellings_);
    if (is_current) tell_of_lanes();
  }
}

void LossRecord::tell_of_lanes() {
  for (LaneLoss& loss : lanes_) loss.told = std::min(loss.told, tellings_);
}

void LossRecord::forget() {
  link_ = kNever;
  failed_.clear();
  lanes_.clear();
  messages_.clear();
}

auto LossRecord::told_of(std::uint64_t group, const Fault& fault) const -> Telling {
  const Telling of_group = was_told_of(group) ? groups_.at(group) : kNever;
  if (fault.cause == Cause::kLinkLost) return std::min(of_group, link_);
  const bool for_a_death = fault.ranks.size() == 1 && is_dead(fault.ranks[0]);
  return std::min(of_group, for_a_death ? dead_.at(fault.ranks[0]) : kNever);
}

std::optional<Fault> LossRecord::take(Telling tellings, const std::set<Rank>& ranks,
                                      std::optional<std::uint64_t> group) {
  const auto is_among = [&](Rank rank) { return ranks.contains(rank); };
  for (const auto& [id, fault] : messages_) {
    if (id != group.value_or(id) || told_of(id, fault) <= tellings) continue;
    if (!std::ranges::all_of(fault.ranks, is_among)) continue;
    note_told(id, fault);
    return fault;
  }
  for (const auto& [fault, told] : lanes_) {
    if (told <= tellings || !std::ranges::all_of(fault.ranks, is_among)) continue;
    ++tellings_;
    tell_of_lanes();
    return fault;
  }
  return {};
}

}  // namespace allsum
