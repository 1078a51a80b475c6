#include "faults/failure_detector.h"

#include <algorithm>

namespace allsum {
namespace {

// A gap between ticks this long means that the process was suspended.
constexpr Duration kSuspension = std::chrono::seconds(2);
// However slow its own rounds are, a rank listens for this many ticks before it calls one silent.
constexpr std::size_t kTicksToAnswer = 5;

// These complete sentences that start with the rank, or the link.
constexpr const char* kUnproved =
    "died or was cut off: its connection ended without warning, as after a crash or a firewall's "
    "reset";
constexpr const char* kReset =
    "its connection was reset while both ranks were alive. Look for a firewall, NAT or proxy "
    "between them";

Fault died(Rank rank, const char* reason) {
  return {.cause = Fault::Cause::kDied, .ranks = {rank}, .reason = reason};
}

Header lane_header(Kind kind, LaneId lane) {
  auto [low, high, number] = lane;
  return {.kind = kind, .stream = low, .call = number, .offset = high};
}

}  // namespace

FailureDetector::FailureDetector(Context& context, Listener& listener)
    : context_(context),
      listener_(listener),
      peers_(context.size),
      recent_ticks_(kTicksToAnswer, Clock::now()) {}

void FailureDetector::announce(Header header, Bytes payload) {
  header.source = context_.rank;
  if (payload.size() <= kMaxPayload) context_.router.send_on_all_lanes(header, payload);
}

// Where every rank has a lane to every other, only faults are forwarded.
bool FailureDetector::must_forward() const { return relaying || !lost_.empty(); }

bool FailureDetector::forward_if_new(const Frame& frame, std::uint64_t& newest) {
  if (frame.header.call <= newest || frame.header.source == context_.rank) return false;
  newest = frame.header.call;
  if (must_forward()) context_.router.send_on_all_lanes(frame.header, frame.bytes());
  return true;
}

void FailureDetector::note_change() {
  ++version_;
  context_.changed.notify_all();
}

LaneId FailureDetector::read_lane(const Header& header) const {
  require(header.stream <= header.offset && header.offset < context_.size, "an unknown lane");
  return {header.stream, header.offset, header.call};
}

bool FailureDetector::just_resumed(Time now) {
  if (now - recent_ticks_.back() > kSuspension) resumed_until_ = now + kSuspension;
  return now < resumed_until_;
}

// Returns whether the proof is new. A rank may have gone on without some others before it ended,
// and its proposals are how they find that out. So those are forwarded ahead of the proof, and a
// process that was suspended, and may have missed them, accepts none.
bool FailureDetector::accept_proof(Rank rank) {
  if (just_resumed(Clock::now()) || !proved_.insert(rank).second) return false;
  for (const auto& [recovery, proposal] : peers_[rank].proposals) {
    context_.router.send_on_all_lanes(
        {.kind = Kind::kProposal, .source = rank, .group = recovery, .call = proposal.serial},
        bytes_of(proposal.text));
  }
  return true;
}

void FailureDetector::report_ended(const Lane& lane) {
  const Rank peer = lane.peer();
  if (lane.said_bye) return report_closing(peer);
  if (closing_.contains(peer)) return report_death(died(peer, "exited"), proved_.contains(peer));
  if (lane.connection->traits.end_proves_death) return report_death(died(peer, ""), true);
  ended_[lane.id] = peer;
  suspect(peer, lane.id);
}

void FailureDetector::suspect(Rank rank, LaneId lane) {
  if (lost_.contains(lane) || presumed_dead_.contains(rank)) return;
  if (rank == context_.rank) return report_lost(lane, kReset);
  if (std::ranges::count(suspects_, rank, &Suspect::rank)) return;
  suspects_.push_back({rank, Clock::now()});
  Header header = lane_header(Kind::kSuspect, lane);
  header.group = rank;
  announce(header);
}

void FailureDetector::give_up_suspects(Time suspected_before) {
  while (!suspects_.empty() && suspects_.front().since <= suspected_before) {
    report_death(died(suspects_.front().rank, kUnproved), false);
  }
}

void FailureDetector::report_death(const Fault& fault, bool certain) {
  const Rank rank = fault.ranks.front();
  Time noticed = Clock::now();
  if (auto found = std::ranges::find(suspects_, rank, &Suspect::rank); found != suspects_.end()) {
    noticed = found->since;
    suspects_.erase(found);
  }
  const bool newly_proved = certain && accept_proof(rank),
             is_new = presumed_dead_.insert(rank).second;
  if (!is_new && !newly_proved) return;
  Writer out;
  fault.write(out);
  announce({.kind = Kind::kDead, .offset = proved_.contains(rank)}, out.bytes());
  if (is_new) listener_.job_fault(deaths_.emplace_back(fault), noticed);
  note_change();
}

void FailureDetector::report_lost(LaneId lane, const std::string& reason) {
  const Rank low = std::get<0>(lane), high = std::get<1>(lane);
  const Fault fault{.cause = Fault::Cause::kLinkLost, .ranks = {low, high}, .reason = reason};
  if (!lost_.emplace(lane, fault).second) return;
  context_.router.drop_lane(lane);
  announce(lane_header(Kind::kLaneLost, lane), bytes_of(reason));
  // This clears both ends. A rank is suspected for one lane at a time, so ours may come next.
  std::erase_if(suspects_, [&](Suspect each) { return each.rank == low || each.rank == high; });
  for (const auto& [ended, peer] : ended_) suspect(peer, ended);
  listener_.job_fault(fault, Clock::now());
  note_change();
}

void FailureDetector::report_failure(std::uint64_t group, const Fault& fault) {
  if (!failures_.emplace(group, fault).second) return;
  // If this rank gives up just after a connection ended, the suspect is the likely cause.
  const bool own =
      fault.cause == Fault::Cause::kAborted && fault.ranks == std::vector{context_.rank};
  if (own && lost_.empty()) give_up_suspects(Time::max());
  Writer out;
  fault.write(out);
  announce({.kind = Kind::kFailed, .group = group}, out.bytes());
  still_relayed_.emplace_back(Clock::now() + 2 * kGrace, group);
  listener_.group_fault(group, fault);
  note_change();
}

void FailureDetector::report_closing(Rank rank) {
  if (!closing_.insert(rank).second) return;
  accept_proof(rank);
  if (must_forward() || rank == context_.rank) {
    context_.router.send_on_all_lanes({.kind = Kind::kClosing, .source = rank}, {});
  }
  note_change();
}

void FailureDetector::count_departure(const Header& left) {
  Peer& peer = peers_[left.source];
  if (left.group == 0) {
    peer.groups_to_leave = left.call;
  } else {
    ++peer.groups_left;
  }
  if (has_left_all_groups(left.source)) note_change();
}

bool FailureDetector::has_left_all_groups(Rank rank) const {
  return peers_[rank].groups_left >= peers_[rank].groups_to_leave;
}

void FailureDetector::propose(std::uint64_t recovery, Bytes proposal) {
  peers_[context_.rank].proposals[recovery] = {++serial_, text_of(proposal)};
  announce({.kind = Kind::kProposal, .group = recovery, .call = serial_}, proposal);
}

void FailureDetector::receive(const Frame& frame) {
  const Header& header = frame.header;
  Reader in(frame.bytes());
  switch (header.kind) {
    case Kind::kDead: {
      const Fault fault = Fault::read(in, context_.size);
      require(fault.ranks.size() == 1, "a death that is not one rank's");
      if (fault.ranks.front() != context_.rank) report_death(fault, header.offset != 0);
      return;
    }
    case Kind::kSuspect:
      require(header.group == header.stream || header.group == header.offset, "an unknown suspect");
      return suspect(header.group, read_lane(header));
    case Kind::kLaneLost:
      return report_lost(read_lane(header), text_of(frame.bytes()));
    case Kind::kFailed:
      return report_failure(header.group, Fault::read(in, context_.size));
    case Kind::kClosing:
      return report_closing(header.source);
    case Kind::kQuery:
      must_report_ |= forward_if_new(frame, peers_[header.source].query_serial);
      return;
    case Kind::kStatus:
      return receive_status(frame);
    default:
      Proposal& proposal = peers_[header.source].proposals[header.group];
      if (!forward_if_new(frame, proposal.serial)) return;
      proposal.text = text_of(frame.bytes());
      note_change();
  }
}

void FailureDetector::tick(Time now) {
  just_resumed(now);
  recent_ticks_.pop_front();
  recent_ticks_.push_back(now);
  give_up_suspects(now - kGrace);
  for (; !still_relayed_.empty() && still_relayed_[0].first <= now; still_relayed_.pop_front()) {
    context_.router.stop_relaying(still_relayed_[0].second);
  }
  send_reports();
}

const Fault* FailureDetector::failure_of(std::uint64_t group) const {
  auto found = failures_.find(group);
  return found == failures_.end() ? nullptr : &found->second;
}

std::map<Rank, std::string> FailureDetector::proposals(std::uint64_t recovery) const {
  std::map<Rank, std::string> all;
  for (Rank rank = 0; rank < context_.size; ++rank) {
    const auto& proposals = peers_[rank].proposals;
    auto found = proposals.find(recovery);
    if (found != proposals.end() && found->second.serial) all[rank] = found->second.text;
  }
  return all;
}

}  // namespace allsum
