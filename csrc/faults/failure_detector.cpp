#include "faults/failure_detector.h"

#include <algorithm>

namespace allsum {

namespace {

// A gap between ticks this long means that the process was suspended.
constexpr Duration kSuspension = std::chrono::seconds(2);

}  // namespace

FailureDetector::FailureDetector(Context& context, Listener& listener)
    : context_(context), listener_(listener), queries_(context.size), answers_(context.size) {}

void FailureDetector::announce(Header header, Bytes payload) {
  header.source = context_.rank;
  if (payload.size() <= kMaxPayload) context_.router.send_on_all_lanes(header, payload);
}

// Where every rank has a lane to the source, passing routine news on would only multiply it.
void FailureDetector::pass_on(const Frame& frame) {
  if (relaying || !lost_.empty()) context_.router.send_on_all_lanes(frame.header, frame.bytes());
}

void FailureDetector::note_news() {
  ++version_;
  context_.changed.notify_all();
}

bool FailureDetector::just_resumed(Time now) {
  if (now - last_tick_ > kSuspension) drowsy_until_ = now + kSuspension;
  return now < drowsy_until_;
}

void FailureDetector::note_end(Rank rank) {
  if (!gone(rank) && just_resumed(Clock::now())) unwitnessed_.insert(rank);
}

void FailureDetector::report_death(Rank rank) {
  if (rank == context_.rank || std::ranges::count(dead_, rank)) return;
  note_end(rank);
  dead_.push_back(rank);
  announce({.kind = Kind::kDead, .stream = rank});
  listener_.job_fault({.cause = Fault::Cause::kDied,
                       .ranks = {rank},
                       .reason = closing_.contains(rank) ? "exited" : ""});
  note_news();
}

void FailureDetector::report_lost(LaneId lane, const std::string& reason) {
  auto [low, high, number] = lane;
  Fault fault{.cause = Fault::Cause::kLinkLost, .ranks = {low, high}, .reason = reason};
  if (!lost_.emplace(lane, fault).second) return;
  if (low == context_.rank) context_.router.drop_lane(high, number);
  if (high == context_.rank) context_.router.drop_lane(low, number);
  announce({.kind = Kind::kLaneLost, .stream = low, .call = number, .offset = high},
           bytes_of(reason));
  listener_.job_fault(fault);
  note_news();
}

void FailureDetector::report_failure(std::uint64_t group, const Fault& fault) {
  if (!failures_.emplace(group, fault).second) return;
  Writer out;
  fault.write(out);
  announce({.kind = Kind::kFailed, .group = group}, out.bytes());
  cooling_.emplace_back(Clock::now() + 2 * kGrace, group);
  listener_.group_fault(group, fault);
  note_news();
}

void FailureDetector::report_closing(const std::set<std::uint64_t>& groups) {
  Writer out;
  out.word(groups.size());
  for (std::uint64_t group : groups) out.word(group);
  announce({.kind = Kind::kClosing}, out.bytes());
  note_closed(context_.rank);
}

void FailureDetector::note_closed(Rank rank) {
  note_end(rank);
  if (closing_.insert(rank).second) note_news();
}

void FailureDetector::propose(std::uint64_t recovery, Bytes proposal) {
  proposals_[{recovery, context_.rank}] = {++serial_, text_of(proposal)};
  announce({.kind = Kind::kProposal, .group = recovery, .call = serial_}, proposal);
}

void FailureDetector::receive(const Frame& frame) {
  const Header& header = frame.header;
  Reader in(frame.bytes());
  auto is_new = [&](std::uint64_t& newest) {
    if (header.call <= newest || header.source == context_.rank) return false;
    newest = header.call;
    pass_on(frame);
    return true;
  };
  switch (header.kind) {
    case Kind::kDead:
      require(header.stream < context_.size, "the death of an unknown rank");
      return report_death(header.stream);
    case Kind::kLaneLost:
      require(header.stream <= header.offset && header.offset < context_.size, "an unknown lane");
      return report_lost({header.stream, header.offset, header.call}, text_of(frame.bytes()));
    case Kind::kFailed:
      return report_failure(header.group, Fault::read(in, context_.size));
    case Kind::kClosing:
      if (auto [entry, fresh] = groups_left_.try_emplace(header.source); fresh) {
        for (std::size_t left = in.count(); left > 0; --left) entry->second.insert(in.word());
        if (header.source != context_.rank) pass_on(frame);
      }
      return note_closed(header.source);
    case Kind::kQuery:
      must_answer_ |= is_new(queries_[header.source]);
      return;
    case Kind::kStatus:
      if (Status status = read_status(in, context_.size); is_new(answers_[header.source].serial)) {
        answers_[header.source].heard = Clock::now();
        answers_[header.source].status = std::move(status);
      }
      return;
    default:
      if (auto& [serial, text] = proposals_[{header.group, header.source}]; is_new(serial)) {
        text = text_of(frame.bytes());
        note_news();
      }
  }
}

void FailureDetector::inquire() { must_ask_ = true; }

void FailureDetector::tick(Time now) {
  just_resumed(now);
  last_tick_ = now;
  for (; !cooling_.empty() && cooling_.front().first <= now; cooling_.pop_front()) {
    context_.router.stop_relaying(cooling_.front().second);
  }
  if (std::exchange(must_ask_, false)) announce({.kind = Kind::kQuery, .call = ++serial_});
  if (std::exchange(must_answer_, false)) {
    Writer out;
    write_status(out, listener_.status());
    announce({.kind = Kind::kStatus, .call = ++serial_}, out.bytes());
  }
}

bool FailureDetector::gone(Rank rank) const {
  return closing_.contains(rank) || std::ranges::count(dead_, rank);
}

bool FailureDetector::closed_without(Rank rank, std::uint64_t group) const {
  auto found = groups_left_.find(rank);
  return found != groups_left_.end() && !found->second.contains(group);
}

bool FailureDetector::answered(Time since) const {
  for (Rank rank = 0; rank < context_.size; ++rank) {
    if (rank != context_.rank && !gone(rank) && answers_[rank].heard < since) return false;
  }
  return true;
}

Fault FailureDetector::blame(const GroupStatus& waiter, std::span<const Rank> relays, Time since) {
  const Status own = listener_.status();
  // A rank that has closed answers no more, and had it missed the call, we would have heard.
  const Status finished = {{waiter.id, UINT64_MAX}};
  std::vector<const Status*> statuses(context_.size);
  for (Rank rank = 0; rank < context_.size; ++rank) {
    if (closing_.contains(rank)) statuses[rank] = &finished;
    if (answers_[rank].heard >= since) statuses[rank] = &answers_[rank].status;
  }
  statuses[context_.rank] = &own;
  return allsum::blame(waiter, statuses, relays, context_.routes);
}

const Fault* FailureDetector::failure_of(std::uint64_t group) const {
  auto found = failures_.find(group);
  return found == failures_.end() ? nullptr : &found->second;
}

std::map<Rank, std::string> FailureDetector::proposals(std::uint64_t recovery) const {
  std::map<Rank, std::string> found;
  for (const auto& [key, proposal] : proposals_) {
    if (key.first == recovery && proposal.first) found[key.second] = proposal.second;
  }
  return found;
}

}  // namespace allsum
