#include "faults/failure_detector.h"

#include <algorithm>

namespace allsum {
namespace {

// A gap between ticks this long means that the process was suspended.
constexpr Duration kSuspension = std::chrono::seconds(2);
// However slow its own rounds are, a rank listens for this many ticks before it calls one silent.
constexpr std::size_t kTicksToAnswer = 5;
// How long a suspect has to answer if its accuser has gone.
constexpr Duration kUnjudged = std::chrono::milliseconds(1500);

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
bool FailureDetector::must_forward() const {
  auto has_lanes_down = [](const Peer& peer) { return !peer.lanes_down.empty(); };
  return relaying || !lost_.empty() || std::ranges::any_of(peers_, has_lanes_down);
}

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
  if (!lane.resumption.enabled) {
    if (closing_.contains(peer)) return give_up(peer);
    if (lane.connection->traits.end_proves_death) return report_death(died(peer, ""), true);
  }
  ended_[lane.id] = {peer, Clock::now()};
  suspect(peer, lane.id);
}

void FailureDetector::report_unanswered(LaneId lane, Duration patience) {
  const auto ended = ended_.find(lane);
  if (ended == ended_.end()) return;
  if (const Rank peer = ended->second.peer; ended->second.answered) {
    if (!may_have_left_unheard(peer)) return;
    ended->second = {peer, Clock::now()};
    suspect(peer, lane);
  }
  const auto found = std::ranges::find(suspects_, ended->second.peer, &Suspect::rank);
  if (found == suspects_.end()) return;
  if (closing_.contains(found->rank)) patience = {};
  found->deadline = std::min(found->deadline, ended->second.since + patience);
}

// Once all but the peer are closing, this rank too, none stays to pass on the peer's word.
bool FailureDetector::may_have_left_unheard(Rank peer) const {
  for (Rank rank = 0; rank < context_.size; ++rank) {
    if (rank != peer && !gone(rank)) return false;
  }
  return !gone(peer) && !context_.router.reaches(peer);
}

void FailureDetector::report_reconnected(Rank peer) {
  std::erase_if(ended_, [&](const auto& lane) { return lane.second.peer == peer; });
  const auto found = std::ranges::find(suspects_, peer, &Suspect::rank);
  if (found != suspects_.end()) found->deadline = Time::max();
}

void FailureDetector::suspect(Rank rank, LaneId lane) {
  if (lost_.contains(lane) || presumed_dead_.contains(rank) || suspects(rank)) return;
  const auto [low, high, number] = lane;
  const Time now = Clock::now(), deadline = context_.router.resumes() ? Time::max() : now + kGrace;
  suspects_.push_back({rank, rank == low ? high : low, now, deadline});
  Header header = lane_header(Kind::kSuspect, lane);
  header.group = rank;
  header.priority = peers_[rank].answers;
  announce(header);
}

// The route by which a peer answered may have gone.
void FailureDetector::suspect_again() {
  for (auto& [id, ended] : ended_) {
    if (std::exchange(ended.answered, false)) ended.since = Clock::now();
    suspect(ended.peer, id);
  }
}

void FailureDetector::receive_suspicion(const Header& header) {
  require(header.group == header.stream || header.group == header.offset, "an unknown suspect");
  const LaneId lane = read_lane(header);
  const auto rank = static_cast<Rank>(header.group);
  if (header.priority < peers_[rank].answers) return;  // It has answered this one.
  if (rank != context_.rank) return suspect(rank, lane);
  if (!context_.router.resumes()) return report_lost(lane, kReset);
  clear_suspect(rank, peers_[rank].answers + 1);
}

void FailureDetector::clear_suspect(Rank rank, std::uint32_t answers) {
  if (answers <= peers_[rank].answers) return;
  peers_[rank].answers = answers;
  context_.router.send_on_all_lanes({.kind = Kind::kAlive, .source = rank, .call = answers}, {});
  for (auto& [id, ended] : ended_) ended.answered |= ended.peer == rank;
  std::erase_if(suspects_, [&](const Suspect& each) { return each.rank == rank; });
}

// The rank that saw a lane end judges its peer. If it has gone without doing so, everyone does.
void FailureDetector::give_up_suspects(Time due_by) {
  for (Suspect& each : suspects_) {
    if (gone(each.accuser)) each.deadline = std::min(each.deadline, each.since + kUnjudged);
  }
  auto due = [&](const Suspect& each) { return each.deadline <= due_by; };
  while (std::ranges::any_of(suspects_, due)) give_up(std::ranges::find_if(suspects_, due)->rank);
}

// Those that it accused before it was itself suspected go first, as the likely cause.
void FailureDetector::give_up(Rank suspect) {
  if (closing_.contains(suspect)) {
    return report_death(died(suspect, "exited"), proved_.contains(suspect));
  }
  const auto own = std::ranges::find(suspects_, suspect, &Suspect::rank);
  const auto earlier = std::ranges::find(suspects_.begin(), own, suspect, &Suspect::accuser);
  if (earlier == own) return report_death(died(suspect, kUnproved), false);
  give_up(earlier->rank);
  give_up(suspect);
}

void FailureDetector::report_lanes_down(std::set<LaneId> lanes) {
  Writer out;
  out.word(lanes.size());
  for (const auto& [low, high, number] : lanes) out.word(low).word(high).word(number);
  peers_[context_.rank].lanes_down = std::move(lanes);
  announce({.kind = Kind::kLanesDown, .call = ++serial_}, out.bytes());
}

void FailureDetector::receive_lanes_down(const Frame& frame) {
  Peer& peer = peers_[frame.header.source];
  if (frame.header.call <= peer.lanes_serial || frame.header.source == context_.rank) return;
  Reader in(frame.bytes());
  std::set<LaneId> lanes;
  for (std::size_t left = in.word(); left > 0; --left) {
    lanes.insert(LaneId{in.below(context_.size), in.below(context_.size), in.below(UINT32_MAX)});
  }
  peer.lanes_serial = frame.header.call;
  peer.lanes_down = std::move(lanes);
  context_.router.send_on_all_lanes(frame.header, frame.bytes());
  context_.router.wake_healer();
}

std::set<LaneId> FailureDetector::lanes_down() const {
  std::set<LaneId> all;
  for (const Peer& peer : peers_) all.insert(peer.lanes_down.begin(), peer.lanes_down.end());
  std::erase_if(all, [&](const LaneId& lane) {
    return lost_.contains(lane) || presumed_dead_.contains(std::get<0>(lane)) ||
           presumed_dead_.contains(std::get<1>(lane));
  });
  return all;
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
  if (is_new && context_.router.resumes()) suspect_again();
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
  suspect_again();
  listener_.job_fault(fault, Clock::now());
  note_change();
}

void FailureDetector::report_failure(std::uint64_t group, const Fault& fault) {
  if (!failures_.emplace(group, fault).second) return;
  // If this rank gives up just after a connection ended, the suspect is the likely cause.
  const bool own =
      fault.cause == Fault::Cause::kAborted && fault.ranks == std::vector{context_.rank};
  if (own && lost_.empty()) give_up_suspects(Clock::now() + kUnjudged);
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
  const bool lane_has_ended = peers_[rank].answers > 0;  // It may not count as down yet.
  if (must_forward() || lane_has_ended || rank == context_.rank) {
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
      return receive_suspicion(header);
    case Kind::kAlive:
      return clear_suspect(header.source, static_cast<std::uint32_t>(header.call));
    case Kind::kLanesDown:
      return receive_lanes_down(frame);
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
  give_up_suspects(now);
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
