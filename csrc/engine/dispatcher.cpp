#include "engine/dispatcher.h"

#include <algorithm>

namespace allsum {

namespace {

constexpr std::size_t kRemembered = 4096;

}  // namespace

Dispatcher::Dispatcher(Rank rank, Rank size, std::size_t credit_bytes)
    : context(rank, size, credit_bytes, *this), detector(context, *this) {}

void Dispatcher::set_routes(std::vector<Route> routes, bool relaying) {
  if (routes.size() != context.size) throw BadCall("there must be one route for each rank");
  context.routes = std::move(routes);
  detector.relaying |= relaying;
}

bool Dispatcher::settled() const { return std::ranges::all_of(busy_, &Group::settled); }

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
  for (Rank rank : detector.dead())
    group->consider({.cause = Fault::Cause::kDied, .ranks = {rank}});
  for (const auto& [lane, fault] : detector.lost()) {
    if (!group->spec().avoided.contains(lane)) group->consider(fault);
  }
  return group;
}

void Dispatcher::close(Group& group) {
  const std::uint64_t id = group.spec().id;
  if (find(id) != &group) return;
  group.leave();
  closed_.insert(id);
  closed_order_.push_back(id);
  if (closed_order_.size() > kRemembered) {
    closed_.erase(closed_order_.front());
    closed_order_.pop_front();
  }
  std::erase(busy_, &group);
  groups_.erase(id);
}

void Dispatcher::close_all() {
  while (!groups_.empty()) close(*groups_.begin()->second);
  backlogs_.clear();
}

void Dispatcher::announce_closing() {
  close_all();
  detector.report_closing(closed_);
}

void Dispatcher::enlist(Group& group) {
  if (!group.idle() && !std::exchange(group.listed, true)) busy_.push_back(&group);
}

bool Dispatcher::advance() {
  bool worked = context.router.poll_buffered();
  for (Group* group : busy_) worked |= group->advance();
  std::erase_if(busy_, [](Group* group) { return !(group->listed = !group->idle()); });
  return context.router.flush() || worked;
}

void Dispatcher::tick(Time now) {
  for (Group* group : busy_) group->tick(now);
  detector.tick(now);
  if (now < next_lane_check_) return;
  next_lane_check_ = now + std::chrono::milliseconds(500);
  context.router.check_health();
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
  if (Group* group = find(header.group)) return group->receive(std::move(frame));
  if (closed_.contains(header.group)) return context.refund(header);
  backlogs_[header.group].frames.push_back(std::move(frame));
}

void Dispatcher::receive_memory(std::uint64_t name, Fd memory) {
  if (PeerMappings::names_a_heap(name))
    return context.peer_mappings.receive(name, std::move(memory));
  if (Group* group = find(name)) return group->receive_memory(memory);
  if (!closed_.contains(name)) backlogs_[name].memory = std::move(memory);
}

void Dispatcher::lane_ended(const Lane& lane) {
  context.peer_mappings.forget(lane.peer());
  lane.said_bye ? detector.note_closed(lane.peer()) : detector.report_death(lane.peer());
}

void Dispatcher::lane_lost(const Lane& lane, const std::string& reason) {
  const Rank peer = lane.peer(), rank = context.rank;
  detector.report_lost({std::min(peer, rank), std::max(peer, rank), lane.spec.number}, reason);
}

void Dispatcher::job_fault(const Fault& fault) {
  for (auto& [id, group] : groups_) group->consider(fault);
}

void Dispatcher::group_fault(std::uint64_t id, const Fault& fault) {
  if (Group* group = find(id)) group->fail(fault);
}

Status Dispatcher::status() const {
  Status status;
  for (const auto& [id, group] : groups_) status.push_back(group->status());
  return status;
}

}  // namespace allsum
