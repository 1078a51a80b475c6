// How a group runs its calls. What it does when they go wrong is in group_faults.cpp.
#include "engine/group.h"

#include <algorithm>

namespace allsum {

Group::Group(Context& context, FailureDetector& detector, GroupSpec spec)
    : context_(context), detector_(detector), spec_(std::move(spec)) {
  for (std::uint32_t member = 0; member < size(); ++member)
    member_of_[spec_.members[member]] = member;
  member_ = member_of_.at(context.rank);
  messages_.emplace(context, spec_.id, spec_.members);
  const CheckSchedule* schedule = spans_hosts() ? &*spec_.schedule : nullptr;
  guarded([&] {
    algorithms_ = make_algorithms({context, spec_.id, spec_.members, member_, schedule, programs_});
  });
}

// Returns false if the action threw, which aborts the group.
template <class Action>
bool Group::guarded(Action action) {
  try {
    action();
    return true;
  } catch (const std::exception& error) {
    abort(fault_from(rank(), error));
    return false;
  }
}

void Group::receive_memory(const Fd& memory) {
  if (fault_) return;
  guarded([&] {
    for (const auto& algorithm : algorithms_) algorithm->receive_memory(memory);
  });
}

// The first member plans the collectives, and a sender its own large messages.
bool Group::needs_own_plan(const Call& call) const {
  if (!spans_hosts() || call.collective() == Collective::kRecv) return false;
  if (call.is_message()) return call.signature.bytes > kEagerBytes && call.peer != member_;
  return member_ == 0 && spec_.schedule->needs_program(call, size());
}

void Group::submit(std::shared_ptr<Call> call) {
  context_.tracer.submitted(*call, spec_.id);
  const bool receives = call->collective() == Collective::kRecv;
  if (fault_) {
    const bool salvage = receives && fault_->cause == Fault::Cause::kDied;
    if (!salvage || !messages_->take_delivered(call)) context_.fail(*call, spec_.id, fault_);
    return;
  }
  const bool queued = guarded([&] {
    if (receives) return messages_->post_receive(call);
    if (call->is_message()) return messages_->send(call, programs_.find(*call));
    call->number = ++submitted_;
    calls_.push_back(call);
  });
  if (!queued && !call->done) context_.fail(*call, spec_.id, fault_);
}

void Group::start() {
  running_ = true;
  Call& call = *current();
  context_.tracer.began(call);
  call.protect_inputs(member_);
  Algorithm::Role role = Algorithm::Role::kNone;
  for (const auto& algorithm : algorithms_) {
    if (role == Algorithm::Role::kMoves) {
      if (algorithm->check(call)) active_.insert(active_.begin(), algorithm.get());
    } else if ((role = algorithm->begin(call)) != Algorithm::Role::kNone) {
      active_.push_back(algorithm.get());
    }
  }
  if (!early_.empty()) replay_early();
}

// Frames that no algorithm takes yet are put back.
void Group::replay_early() {
  for (Frame& frame : std::exchange(early_, {})) receive_for_call(std::move(frame));
}

void Group::stop() {
  active_.clear();
  for (const auto& algorithm : algorithms_) algorithm->stop();
}

void Group::finish_current() {
  stop();
  auto call = std::move(calls_.front());
  calls_.pop_front();
  running_ = false;
  ++finished_;
  if (!(call->signature.flags & Signature::kInternal)) ++user_calls_finished_;
  context_.finish(*call);
  if (fault_) end_calls();
}

// The call is done once every algorithm is.
Progress Group::advance_algorithms() {
  if (programs_.revisions.take_decision()) replay_early();
  bool done = true, worked = false;
  for (Algorithm* algorithm : active_) {
    const Progress progress = algorithm->advance();
    if (progress == Progress::kMismatched) return progress;
    if (!early_.empty() && algorithm->take_readiness()) replay_early();
    done &= progress == Progress::kDone;
    worked |= progress == Progress::kWorked;
  }
  if (mismatched_call_ == current()->number) return Progress::kMismatched;
  return done ? Progress::kDone : worked ? Progress::kWorked : Progress::kWaiting;
}

bool Group::advance() {
  bool worked = !messages_->idle() && messages_->advance();
  if (messages_->mismatch() && !fault_) raise(*messages_->mismatch(), nullptr);
  if (!running_ && !calls_.empty()) {
    guarded([&] { start(); });
    worked = true;
  }
  if (!left_after_.empty() && !fault_) check_departures();
  if (!running_ || mismatched_since_) return worked;

  Progress progress = Progress::kWorked;
  guarded([&] { progress = advance_algorithms(); });
  if (progress == Progress::kMismatched) report_mismatch();
  if (progress == Progress::kDone) finish_current();
  return worked || progress != Progress::kWaiting;
}

void Group::set_asleep(bool asleep) {
  for (Algorithm* algorithm : active_) algorithm->set_asleep(asleep);
}

Placement Group::place(const Header& header) {
  if (header.flags & kMessage) {
    auto sender = member_of_.find(header.source);
    return sender == member_of_.end() ? Placement{} : messages_->place(sender->second, header);
  }
  const bool is_current = !active_.empty() && header.call == current()->number;
  return is_current ? active_.back()->place(header) : Placement{};
}

void Group::receive(Frame frame) {
  const Header& header = frame.header;
  auto sender = member_of_.find(header.source);
  require(sender != member_of_.end(), "a frame from outside its group");
  if (header.kind == Kind::kProgram) {
    receive_program(frame);
  } else if (header.kind == Kind::kLeft) {
    left_after_[sender->second] = header.call;
    left_messages_[sender->second] = header.offset;
  } else if (header.kind == Kind::kMismatch) {
    mismatched_call_ = header.call;
    Reader in(frame.bytes());
    sides_[header.source] = {in.text(), in.text()};
    conclude_mismatch(Clock::now());
  } else if (header.flags & kMessage) {
    messages_->receive(sender->second, std::move(frame));
  } else {
    receive_for_call(std::move(frame));
  }
}

bool Group::has_messages(Rank sender, std::uint64_t last) const {
  auto member = member_of_.find(sender);
  return member != member_of_.end() && messages_->has_arrived(member->second, last);
}

void Group::receive_for_call(Frame frame) {
  const Header header = frame.header;
  const bool is_current = !active_.empty() && header.call == current()->number;
  auto takes = [&](Algorithm* algorithm) { return algorithm->receive(frame); };
  const bool taken = is_current && std::ranges::any_of(active_, takes);
  if (!taken && header.call > finished_ && (!fault_ || is_current)) {
    return early_.push_back(std::move(frame));
  }
  context_.refund(header);
}

void Group::discard_early() {
  for (const Frame& frame : std::exchange(early_, {})) context_.refund(frame.header);
}

void Group::hand_out(std::uint32_t member, std::uint32_t key, Bytes program) {
  if (fault_ && !running_) return;
  if (member == member_) {
    programs_.add(key, program, context_.size);
    if (!messages_->sending()) programs_.retired.clear();
    return replay_early();
  }
  Header header{.kind = Kind::kProgram, .stream = key, .group = spec_.id, .call = program.size()};
  for (; header.offset < program.size(); header.offset += kEagerBytes) {
    Bytes rest = program.subspan(header.offset);
    context_.tell(spec_.members.at(member), header, rest.first(std::min(rest.size(), kEagerBytes)));
  }
}

// Pieces may overtake each other on parallel lanes.
void Group::receive_program(const Frame& frame) {
  const Header& header = frame.header;
  auto& pieces = programs_.pieces[header.stream];
  pieces[header.offset] = text_of(frame.bytes());
  if (pieces.size() * kEagerBytes < header.call) return;
  std::string program;
  for (const auto& [offset, piece] : pieces) program += piece;
  programs_.pieces.erase(header.stream);
  hand_out(member_, header.stream, bytes_of(program));
}

}  // namespace allsum
