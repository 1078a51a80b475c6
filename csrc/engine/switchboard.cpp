#include "engine/switchboard.h"

#include <algorithm>

namespace allsum {

namespace {

constexpr std::size_t kRemembered = 4096;

}  // namespace

Switchboard::Switchboard(Rank rank, Rank size, std::size_t credit_bytes)
    : context(rank, size, credit_bytes, *this), watch(context, *this) {}

void Switchboard::set_routes(std::vector<Route> routes, bool relaying) {
  if (routes.size() != context.size) throw BadCall("there must be one route for each rank");
  context.routes = std::move(routes);
  watch.relaying |= relaying;
}

bool Switchboard::settled() const { return std::ranges::all_of(busy_, &Group::settled); }

Group* Switchboard::find(std::uint64_t id) const {
  auto found = groups_.find(id);
  return found == groups_.end() ? nullptr : found->second.get();
}

std::shared_ptr<Group> Switchboard::open(GroupSpec spec) {
  const std::uint64_t id = spec.id;
  if (id == 0 || find(id) || closed_.contains(id)) throw BadCall("this group was made before");
  auto group = std::make_shared<Group>(context, watch, std::move(spec));
  groups_[id] = group;
  if (auto backlog = backlogs_.extract(id)) {
    if (backlog.mapped().memory) group->receive_memory(*backlog.mapped().memory);
    try {
      for (Frame& frame : backlog.mapped().frames) group->receive(std::move(frame));
    } catch (const Malformed& error) {
      group->abort(std::string("it received ") + error.what());
    }
  }
  if (const Fault* fault = watch.failure_of(id)) group->fail(*fault);
  for (Rank rank : watch.dead()) group->consider({.cause = Fault::Cause::kDied, .ranks = {rank}});
  for (const auto& [lane, fault] : watch.lost()) {
    if (!group->spec().avoided.contains(lane)) group->consider(fault);
  }
  return group;
}

void Switchboard::close(Group& group) {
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

void Switchboard::close_all() {
  while (!groups_.empty()) close(*groups_.begin()->second);
  backlogs_.clear();
}

void Switchboard::announce_closing() {
  close_all();
  watch.report_closing(closed_);
}

void Switchboard::enlist(Group& group) {
  if (!group.idle() && !std::exchange(group.listed, true)) busy_.push_back(&group);
}

bool Switchboard::advance() {
  bool worked = context.mesh.serve_rings();
  for (Group* group : busy_) worked |= group->advance();
  std::erase_if(busy_, [](Group* group) { return !(group->listed = !group->idle()); });
  return context.mesh.flush() || worked;
}

void Switchboard::tick(Time now) {
  for (Group* group : busy_) group->tick(now);
  watch.tick(now);
  if (now < next_lane_check_) return;
  next_lane_check_ = now + std::chrono::milliseconds(500);
  context.mesh.check_lanes();
}

void Switchboard::set_groups_asleep(bool asleep) {
  for (Group* group : busy_) group->set_asleep(asleep);
}

Placement Switchboard::place(const Header& header) {
  const bool is_message = header.kind == Kind::kEnvelope && (header.flags & kMessage);
  Group* group = header.kind == Kind::kData || is_message ? find(header.group) : nullptr;
  return group ? group->place(header) : Placement{};
}

void Switchboard::receive(Frame frame) {
  const Header& header = frame.header;
  if (header.kind >= Kind::kDead) return watch.receive(frame);
  if (header.kind == Kind::kRefund) return context.regain_allowance(header.source, header.offset);
  if (Group* group = find(header.group)) return group->receive(std::move(frame));
  if (closed_.contains(header.group)) return context.refund(header);
  backlogs_[header.group].frames.push_back(std::move(frame));
}

void Switchboard::receive_memory(std::uint64_t name, Fd memory) {
  if (Lenders::names_a_heap(name)) return context.lenders.receive(name, std::move(memory));
  if (Group* group = find(name)) return group->receive_memory(memory);
  if (!closed_.contains(name)) backlogs_[name].memory = std::move(memory);
}

void Switchboard::peer_ended(Rank peer, bool said_bye) {
  context.lenders.forget(peer);
  said_bye ? watch.note_closed(peer) : watch.report_death(peer);
}

void Switchboard::lane_lost(Rank peer, std::uint32_t lane, const std::string& reason) {
  watch.report_lost({std::min(peer, context.rank), std::max(peer, context.rank), lane}, reason);
}

void Switchboard::job_fault(const Fault& fault) {
  for (auto& [id, group] : groups_) group->consider(fault);
}

void Switchboard::group_fault(std::uint64_t id, const Fault& fault) {
  if (Group* group = find(id)) group->fail(fault);
}

Status Switchboard::status() const {
  Status status;
  for (const auto& [id, group] : groups_) status.push_back(group->status());
  return status;
}

}  // namespace allsum
