// How a group notices that a call cannot finish, and how it ends.
#include <algorithm>

#include "engine/group.h"

namespace allsum {
namespace {

using namespace std::chrono_literals;
using Cause = Fault::Cause;
using Timer = Call::Timer;

constexpr Duration kTimeToStateSides = 800ms;
constexpr Duration kLatestWarning = 30s;

// When `watch_time` next has anything to do for a call whose time-out is running.
Time due(const Call& call) {
  if (call.timer == Timer::kWaiting)
    return *call.since + std::min(call.timeout / 2, kLatestWarning);
  return call.timer == Timer::kWarned ? *call.since + call.timeout : call.asked;
}

}  // namespace

std::string Group::name(const Call& call) const {
  const std::string text = call.describe() + (call.label.empty() ? "" : " for " + call.label);
  return call.is_message() ? text : "call " + std::to_string(call.number) + ", " + text;
}

void Group::raise(Fault fault, const Call* call) {
  if (fault_) return;
  if (call && fault.during.empty()) fault.during = name(*call);
  fault.call = finished_ + 1;
  detector_.report_failure(spec_.id, fault);
}

void Group::abort(Fault fault) {
  stop();  // First, since reporting can throw, and this frees memory.
  // A death or a lost link is not announced per group, but relays must learn that this one failed.
  if (fault_ && fault_->cause != Cause::kClosed) detector_.report_failure(spec_.id, *fault_);
  raise(std::move(fault), current());
  end_calls();  // No grace period: the caller is about to release its arrays.
}

void Group::fail_if_affected(const Fault& fault, Time noticed) {
  auto needed = [&](Rank rank) { return std::ranges::count(spec_.needed, rank) > 0; };
  if (std::ranges::all_of(fault.ranks, needed)) fail(fault, noticed);
}

void Group::fail(Fault fault, Time noticed) {
  if (fault_) return;
  const bool may_finish = running_ && !mismatched_since_ &&
                          (fault.cause == Cause::kDied || current()->number < fault.call);
  const bool may_arrive = fault.cause == Cause::kDied && !messages_->idle();
  if (running_ && fault.during.empty()) fault.during = name(*current());
  fault_ = std::make_shared<const Fault>(std::move(fault));
  context_.losses.note_failure(spec_.id);
  grace_until_ = noticed + kGrace;
  if (!may_finish && !may_arrive) end_calls();
  while (calls_.size() > (running_ ? 1 : 0)) {
    context_.fail(*calls_.back(), spec_.id, fault_);
    calls_.pop_back();
  }
}

void Group::end_calls() {
  stop();
  running_ = false;
  for (const auto& call : calls_) context_.fail(*call, spec_.id, fault_);
  calls_.clear();
  messages_->fail(fault_);
  discard_early();
}

void Group::leave() {
  // A send that is cut short here would leave its receiver waiting.
  if (!only_receives_pending()) abort("it closed the communicator with calls unfinished");
  for (std::uint32_t member = 0; member < size(); ++member) {
    if (member == member_) continue;
    context_.tell(spec_.members[member], {.kind = Kind::kLeft,
                                          .group = spec_.id,
                                          .call = finished_,
                                          .offset = messages_->sent_to(member)});
  }
  fault_ = std::make_shared<const Fault>();
  end_calls();
  messages_.emplace(context_, spec_.id, spec_.members);
  algorithms_.clear();
  programs_ = {};
}

std::vector<Rank> Group::departed() const {
  std::vector<Rank> ranks;
  for (const auto& [member, calls] : left_after_) ranks.push_back(spec_.members[member]);
  return ranks;
}

void Group::check_departures() {
  for (const auto& [member, calls] : left_after_) {
    if (running_ && current()->number > calls) {
      return raise({.cause = Cause::kLeft, .ranks = {spec_.members[member]}}, current());
    }
  }
  if (const Call* call = messages_->stranded(left_messages_)) {
    auto ranks = call->peer == kAnyMember ? departed() : std::vector{spec_.members[call->peer]};
    raise({.cause = Cause::kLeft, .ranks = ranks}, call);
  }
}

// Tells every member what this one called, so that the error can show each side.
void Group::report_mismatch() {
  stop();
  mismatched_since_ = Clock::now();
  mismatched_call_ = current()->number;
  const auto& [side, label] = sides_[context_.rank] = {current()->describe(), current()->label};
  Writer out;
  out.text(side).text(label);
  const Header header{.kind = Kind::kMismatch, .group = spec_.id, .call = mismatched_call_};
  for (Rank rank : spec_.members) {
    if (rank != context_.rank) context_.tell(rank, header, out.bytes());
  }
  conclude_mismatch(*mismatched_since_);
}

void Group::conclude_mismatch(Time now) {
  if (!mismatched_since_ || fault_) return;
  if (sides_.size() < size() && now < *mismatched_since_ + kTimeToStateSides) return;
  Fault fault{.cause = Cause::kMismatch, .during = "call " + std::to_string(mismatched_call_)};
  for (const auto& [rank, side] : sides_) {
    fault.ranks.push_back(rank);
    fault.sides.push_back(side.first);
    fault.labels.push_back(side.second);
  }
  for (Rank rank : spec_.members) {
    if (!sides_.contains(rank)) fault.absent.push_back(rank);
  }
  raise(std::move(fault), nullptr);
}

GroupStatus Group::status_of(const Call& call) const {
  GroupStatus status{.id = spec_.id, .made = submitted_};
  if (!call.is_message()) {
    status.awaited = call.number;
    status.members = spec_.members;
  } else if (call.matched) {
    status.matched = {spec_.members[call.peer]};
  } else if (call.peer != kAnyMember) {
    status.peers = {spec_.members[call.peer]};
  } else {
    status.peers = spec_.members;
    std::erase(status.peers, context_.rank);
  }
  return status;
}

GroupStatus Group::status() const {
  GroupStatus status = running_ ? status_of(*current()) : GroupStatus{spec_.id, submitted_};
  std::set<Rank> peers, matched;
  for (const Call* call : messages_->timed()) {
    const GroupStatus message = status_of(*call);
    peers.insert(message.peers.begin(), message.peers.end());
    matched.insert(message.matched.begin(), message.matched.end());
  }
  status.matched.assign(matched.begin(), matched.end());
  status.peers.assign(peers.begin(), peers.end());
  return status;
}

void Group::start_timeout(Call& call) {
  if (!call.is_message() || call.since || call.done || call.matching.untimed) return;
  messages_->start_timeout(call);
  messages_due_ = std::min(messages_due_, due(call));
}

void Group::tick(Time now) {
  if (fault_) {
    if (now >= grace_until_) end_calls();
    return;
  }
  conclude_mismatch(now);
  for (Rank rank : detector_.closing()) {
    auto found = member_of_.find(rank);
    if (found == member_of_.end() || !detector_.has_left_all_groups(rank)) continue;
    left_after_.try_emplace(found->second, 0);
    left_messages_.try_emplace(found->second, 0);
  }
  if (running_ && !mismatched_since_) {
    // Taken here and not at the start, so that a quick call never reads the clock.
    if (!current()->since) current()->since = now;
    watch_time(*current(), now);
  }
  if (fault_ || now < messages_due_) return;
  Time next = Time::max();
  for (Call* call : messages_->timed()) {
    watch_time(*call, now);
    if (fault_) return;  // That has emptied the list.
    next = std::min(next, due(*call));
  }
  messages_due_ = next;
}

void Group::watch_time(Call& call, Time now) {
  if (now < due(call)) return;
  const Duration waited = now - *call.since;
  auto ask = [&](Timer next) {
    call.timer = next;
    call.asked = now;
    detector_.inquire();
  };
  if (call.timer != Timer::kAskedToFail && waited >= call.timeout) {
    return ask(Timer::kAskedToFail);
  }
  if (call.timer == Timer::kWaiting) return ask(Timer::kAskedToWarn);
  if (detector_.awaits_answers(call.asked, now)) return;

  Fault fault = detector_.blame(status_of(call), spec_.needed, call.asked);
  fault.during = name(call);
  const bool final = call.timer == Timer::kAskedToFail;
  const Duration shown = final ? call.timeout : waited;
  fault.seconds = std::chrono::duration<double>(shown).count();
  const auto gone = [&](Rank rank) { return detector_.gone(rank); };
  const bool only_computing = !fault.ranks.empty() && std::ranges::none_of(fault.ranks, gone) &&
                              std::ranges::count(fault.sides, "absent") == std::ssize(fault.ranks);
  if (final && !(call.patient && only_computing)) return raise(std::move(fault), &call);
  if (final) call.since = now;
  call.timer = Timer::kWarned;
  if (fault.ranks.empty()) return;  // All members are in the call: it is just large.
  call.warning = std::move(fault);
  context_.changed.notify_all();
}

}  // namespace allsum
