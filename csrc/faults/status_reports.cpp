// How the failure detector learns what every rank is waiting for, when a call is late.
//
// A status leaves out idle groups, unless another rank's status shows that it waits for us in one.
// So a rank may report more than once for one query.
#include <algorithm>

#include "faults/failure_detector.h"

namespace allsum {
namespace {

using namespace std::chrono_literals;

// A rank with thousands of busy groups has that many frames to read before the query, and a long
// status to write. Calling it silent would blame a healthy rank, so it gets longer.
constexpr Duration kTimeToAnswer = 700ms, kTimeForEachGroup = 500us;
constexpr std::size_t kPieceBytes = 64 << 10;

}  // namespace

void FailureDetector::receive_status(const Frame& frame) {
  const Header& header = frame.header;
  Peer& peer = peers_[header.source];
  if (!forward_if_new(frame, peer.status_serial)) return;
  if (header.offset == 0) peer.partial_status.clear();
  if (header.offset != peer.partial_status.size()) return;
  peer.partial_status += text_of(frame.bytes());
  if (peer.partial_status.size() < header.group) return;
  const std::string whole = std::exchange(peer.partial_status, {});
  Reader in(bytes_of(whole));
  peer.status = read_status(in, context_.size);
  peer.status_heard = Clock::now();
  heard_status_ = true;
}

std::set<std::uint64_t> FailureDetector::groups_awaiting_us() const {
  std::set<std::uint64_t> groups;
  for (const Peer& peer : peers_) {
    for (const GroupStatus& group : peer.status) {
      if (std::ranges::count(group.members, context_.rank)) groups.insert(group.id);
    }
  }
  return groups;
}

void FailureDetector::send_reports() {
  wait_graphs_.clear();
  if (!std::exchange(heard_status_, false) && !must_report_) return;
  const std::set<std::uint64_t> asked = groups_awaiting_us();
  if (std::exchange(must_report_, false) || !std::ranges::includes(reported_, asked)) {
    const Status status = listener_.status(asked);
    reported_.clear();
    for (const GroupStatus& group : status) reported_.insert(group.id);
    Writer out;
    write_status(out, status);
    Header header{.kind = Kind::kStatus, .group = out.bytes().size()};
    for (; header.offset < header.group; header.offset += kPieceBytes) {
      const Bytes rest = out.bytes().subspan(header.offset);
      header.call = ++serial_;
      announce(header, rest.first(std::min(rest.size(), kPieceBytes)));
    }
  }
  if (std::exchange(must_ask_, false)) announce({.kind = Kind::kQuery, .call = ++serial_});
}

const WaitGraph& FailureDetector::wait_graph(Time since) {
  // Calls that asked at different times share a graph if the same statuses answer them.
  Time oldest = Time::max();
  for (const Peer& peer : peers_) {
    if (peer.status_heard >= since) oldest = std::min(oldest, peer.status_heard);
  }
  if (auto found = wait_graphs_.find(oldest); found != wait_graphs_.end()) return found->second;
  const Status own = listener_.status(groups_awaiting_us());
  std::vector<const Status*> statuses(context_.size);
  for (Rank rank = 0; rank < context_.size; ++rank) {
    if (peers_[rank].status_heard >= since) statuses[rank] = &peers_[rank].status;
  }
  statuses[context_.rank] = &own;
  return wait_graphs_.try_emplace(oldest, statuses, closing_).first->second;
}

bool FailureDetector::awaits_answers(Time since, Time now) {
  bool all_heard = true;
  std::ptrdiff_t groups = std::ssize(reported_);
  for (Rank rank = 0; rank < context_.size; ++rank) {
    all_heard &= rank == context_.rank || gone(rank) || peers_[rank].status_heard >= since;
    groups = std::max(groups, std::ssize(peers_[rank].status));
  }
  if (all_heard && wait_graph(since).complete()) return false;
  return now < since + kTimeToAnswer + groups * kTimeForEachGroup || recent_ticks_.front() < since;
}

Fault FailureDetector::blame(const GroupStatus& waiter, std::span<const Rank> relays, Time since) {
  return wait_graph(since).blame(waiter, relays, context_.routes);
}

}  // namespace allsum
