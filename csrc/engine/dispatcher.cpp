#include "engine/dispatcher.h"

#include <algorithm>
#include <utility>

namespace allsum {

namespace {

constexpr std::size_t kRemembered = 4096;
// Up to this many busy groups, even dormant ones are polled, which wakes their receives sooner.
constexpr std::size_t kFewGroups = 16;

constexpr const char* kUnacknowledged = "its connection ended with messages unacknowledged";

}  // namespace

Dispatcher::Dispatcher(Rank rank, Rank size, std::size_t credit_bytes)
    : context(rank, size, credit_bytes, *this), detector(context, *this), groups_left_(size) {}

// Returns whether `work` ran to its end.
template <class Work>
bool Dispatcher::guarded(Work work) {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    leave_job(error);
    return false;
  }
}

void Dispatcher::leave_job(const std::exception& error) noexcept {
  context.pool.trim();
  context.router.discard_input();
  try {
    const Fault fault = fault_from(context.rank, error);
    detector.report_death(fault, true);
    context.router.say_bye();
    for (auto& [id, group] : groups_) group->abort(fault);
  } catch (const std::exception&) {
    // Another thread has used up the reserve. The calls that are left end at their time-outs.
  }
}

void Dispatcher::set_routes(std::vector<Route> routes, bool relaying) {
  if (routes.size() != context.size) throw BadCall("there must be one route for each rank");
  context.routes = std::move(routes);
  detector.relaying |= relaying;
  context.losses.forget();
  context.receipts.forget_all();
  timed_out_.clear();
}

bool Dispatcher::only_receives_pending() const {
  return std::ranges::all_of(busy_, &Group::only_receives_pending);
}

Group* Dispatcher::find(std::uint64_t id) const {
  auto found = groups_.find(id);
  return found == groups_.end() ? nullptr : found->second.get();
}

std::shared_ptr<Group> Dispatcher::open(GroupSpec spec) {
  const std::uint64_t id = spec.id;
  if (id == 0 || find(id) || closed_.contains(id)) throw BadCall("this group was made before");
  auto group = std::make_shared<Group>(context, detector, std::move(spec));
  groups_[id] = group;
  if (auto backlog = backlogs_.extract(id)) {
    if (backlog.mapped().memory) group->receive_memory(*backlog.mapped().memory);
    try {
      for (Frame& frame : backlog.mapped().frames) group->receive(std::move(frame));
    } catch (const Malformed& error) {
      group->abort(std::string("it received ") + error.what());
    }
  }
  if (const Fault* fault = detector.failure_of(id)) group->fail(*fault);
  for (const Fault& death : detector.deaths()) group->fail_if_affected(death);
  for (const auto& [lane, fault] : detector.lost()) {
    if (!group->spec().avoided.contains(lane)) group->fail_if_affected(fault);
  }
  return group;
}

void Dispatcher::close(Group& group) {
  const std::uint64_t id = group.spec().id;
  if (find(id) != &group) return;
  // Destructors call this, so it must not throw.
  const auto leave = [&] {
    group.leave();
    for (Rank member : group.spec().members) ++groups_left_[member];
    closed_.insert(id);
    closed_order_.push_back(id);
  };
  if (!guarded(leave)) guarded(leave);
  if (closed_order_.size() > kRemembered) {
    closed_.erase(closed_order_.front());
    closed_order_.pop_front();
  }
  if (std::exchange(group.listed, false)) std::erase(busy_, &group);
  groups_.erase(id);
  context.changed.notify_all();
}

void Dispatcher::announce_closing() {
  for (Group* group : std::exchange(busy_, {})) group->listed = false;
  while (!groups_.empty()) close(*groups_.begin()->second);
  if (detector.closing().contains(context.rank)) return;
  guarded([&] {
    for (Rank rank = 0; rank < context.size; ++rank) {
      if (rank == context.rank) continue;
      context.tell(rank, {.kind = Kind::kLeft, .call = groups_left_[rank]});
    }
    context.receipts.send_requests();
    detector.report_closing(context.rank);
  });
}

void Dispatcher::shut_down() {
  announce_closing();
  backlogs_.clear();
  context.router.close();
  context.peer_mappings.clear();
  context.pool.trim();
  shut_down_ = true;
  context.changed.notify_all();
}

void Dispatcher::enlist(Group& group) {
  if (group.listed || group.idle()) return;
  busy_.push_back(&group);
  group.listed = true;
}

bool Dispatcher::advance(bool poll) {
  bool worked = false;
  guarded([&] {
    worked = poll && context.router.poll();
    worked |= context.router.poll_buffered();
    for (Group* group : busy_) worked |= group->advance();
    for (; !context.aborts.empty(); context.aborts.pop_back(), worked = true) {
      if (Group* group = find(context.aborts.back().first))
        group->abort(context.aborts.back().second);
    }
    std::erase_if(busy_, [](Group* group) { return !(group->listed = !group->idle()); });
    worked |= context.router.flush();
  });
  return worked;
}

void Dispatcher::set_aside_dormant_groups() {
  if (busy_.size() > kFewGroups) {
    std::erase_if(busy_, [](Group* group) { return !(group->listed = !group->dormant()); });
  }
  if (std::exchange(seen_version_, detector.version()) != detector.version()) {
    for (auto& [id, group] : groups_) enlist(*group);
  }
}

void Dispatcher::tick(Time now) {
  guarded([&] {
    set_aside_dormant_groups();
    for (Group* group : busy_) group->tick(now);
    context.receipts.send_requests();
    send_receipts();
    detector.tick(now);
    context.router.tick(now);
  });
}

std::vector<Rank> Dispatcher::undelivered(std::span<const Rank> peers, bool all_bytes) {
  return worth_awaiting(peers, context.router.undelivered(all_bytes));
}

std::vector<Rank> Dispatcher::unconfirmed(std::span<const Rank> peers) const {
  return worth_awaiting(peers, context.receipts.owing());
}

std::vector<Rank> Dispatcher::worth_awaiting(std::span<const Rank> peers,
                                             const std::set<Rank>& late) const {
  std::vector<Rank> awaited;
  std::ranges::copy_if(peers, std::back_inserter(awaited), [&](Rank peer) {
    return late.contains(peer) && !detector.gone(peer) && !timed_out_.contains(peer);
  });
  return awaited;
}

void Dispatcher::set_groups_asleep(bool asleep) {
  for (Group* group : busy_) group->set_asleep(asleep);
}

Placement Dispatcher::place(const Header& header) {
  const bool is_message = header.kind == Kind::kEnvelope && (header.flags & kMessage);
  Group* group = header.kind == Kind::kData || is_message ? find(header.group) : nullptr;
  return group ? group->place(header) : Placement{};
}

void Dispatcher::receive(Frame frame) {
  const Header& header = frame.header;
  if (header.kind >= Kind::kDead) return detector.receive(frame);
  if (header.kind == Kind::kRefund) return context.regain_allowance(header.source, header.offset);
  if (header.kind == Kind::kNote) return link_watch.receive_note(frame);
  if (header.kind == Kind::kReceiptRequest || header.kind == Kind::kReceipt) {
    context.receipts.receive(header);
    return send_receipts();
  }
  if (header.kind == Kind::kLeft) detector.count_departure(header);
  if (header.group == 0) return;
  if (Group* group = find(header.group)) {
    group->receive(std::move(frame));
    return enlist(*group);
  }
  if (closed_.contains(header.group)) return context.refund(header);
  backlogs_[header.group].frames.push_back(std::move(frame));
}

// A group that is closed needs none, and one that is yet to be made has them in its backlog.
bool Dispatcher::has_messages(Receipts::Channel channel, std::uint64_t last) const {
  const auto [id, sender] = channel;
  if (const Group* group = find(id)) return group->has_messages(sender, last);
  const auto backlog = backlogs_.find(id);
  if (backlog == backlogs_.end()) return closed_.contains(id);
  const auto is_asked_for = [&, sender = sender](const Frame& frame) {
    const Header& header = frame.header;
    return header.kind == Kind::kEnvelope && header.source == sender && header.call <= last;
  };
  return std::cmp_equal(std::ranges::count_if(backlog->second.frames, is_asked_for), last);
}

void Dispatcher::send_receipts() {
  context.receipts.answer(std::bind_front(&Dispatcher::has_messages, this));
}

void Dispatcher::receive_memory(std::uint64_t name, Fd memory) {
  if (PeerMappings::names_a_heap(name))
    return context.peer_mappings.receive(name, std::move(memory));
  if (Group* group = find(name)) return group->receive_memory(memory);
  if (!closed_.contains(name)) backlogs_[name].memory = std::move(memory);
}

void Dispatcher::lane_ended(const Lane& lane) {
  const Rank peer = lane.peer();
  context.peer_mappings.forget(peer);
  const bool expected = lane.said_bye || detector.gone(peer);
  if (!expected && !lane.delivered(lane.writer.messages_end()).value_or(true)) {
    note_lost_messages(peer);
  }
  detector.report_ended(lane);
}

void Dispatcher::lane_abandoned(const Lane& lane) {
  if (!detector.gone(context.rank)) detector.report_ended(lane);
}

void Dispatcher::note_lost_messages(Rank peer) {
  context.losses.note_lane(
      {.cause = Fault::Cause::kLinkLost, .ranks = {context.rank, peer}, .reason = kUnacknowledged});
}

// With relays, our data may have been on any lane, on its way to any rank that is still there.
bool Dispatcher::may_have_lost_data(const Fault& lost_lane) const {
  const Rank a = lost_lane.ranks[0], b = lost_lane.ranks[1], self = context.rank;
  if (!detector.relaying) return (a == self || b == self) && !detector.gone(a == self ? b : a);
  for (Rank rank = 0; rank < context.size; ++rank) {
    if (rank != self && !detector.gone(rank)) return true;
  }
  return false;
}

void Dispatcher::job_fault(const Fault& fault, Time noticed) {
  if (fault.cause != Fault::Cause::kLinkLost) {
    const Rank dead = fault.ranks.front();
    context.losses.note_death(dead);
    context.receipts.relay_ended(dead, [&](Rank receiver) { return detector.gone(receiver); });
    const bool at_risk = context.router.stop_resuming(dead);
    if (at_risk && !detector.closing().contains(dead)) note_lost_messages(dead);
  }
  context.receipts.repeat_requests();
  const bool lost_lane = fault.cause == Fault::Cause::kLinkLost && fault.ranks.size() == 2;
  if (lost_lane && may_have_lost_data(fault)) {
    context.losses.note_lane(fault);
    context.receipts.forget_all();  // This loss stands for them.
  }
  for (auto& [id, group] : groups_) group->fail_if_affected(fault, noticed);
}

void Dispatcher::group_fault(std::uint64_t id, const Fault& fault) {
  if (fault.cause == Fault::Cause::kTimeout)
    timed_out_.insert(fault.ranks.begin(), fault.ranks.end());
  if (Group* group = find(id)) group->fail(fault);
}

Status Dispatcher::status(const std::set<std::uint64_t>& asked) const {
  Status status;
  for (const Group* group : busy_) {
    if (!asked.contains(group->spec().id)) status.push_back(group->status());
  }
  for (std::uint64_t id : asked) status.push_back(find(id) ? find(id)->status() : GroupStatus{id});
  return status;
}

}  // namespace allsum
