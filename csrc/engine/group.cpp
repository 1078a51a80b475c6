// How a group runs its calls. What it does when they go wrong is in group_faults.cpp.
#include "engine/group.h"

#include <system_error>

namespace allsum {
namespace {

constexpr std::uint32_t kRiderStream = 1;
constexpr const char* kMisfit = "its program does not fit its call";

}  // namespace

Group::Group(Context& context, FailureDetector& detector, GroupSpec spec)
    : context_(context), detector_(detector), spec_(std::move(spec)) {
  for (std::uint32_t member = 0; member < size(); ++member)
    member_of_[spec_.members[member]] = member;
  member_ = member_of_.at(context.rank);
  mailbox_.emplace(context, spec_.id, spec_.members);
  if (spec_.pattern || member_ != 0) return;
  auto memory = std::make_shared<Fd>(create_shared_memory(ShmCollective::bytes_for(size())));
  board_.emplace(context, *memory, spec_.members, member_);
  for (Rank rank : std::span(spec_.members).subspan(1))
    context.router.share(rank, spec_.id, memory);
}

void Group::receive_memory(const Fd& memory) {
  if (board_ || spec_.pattern || fault_) return;
  try {
    board_.emplace(context_, memory, spec_.members, member_);
  } catch (const std::system_error& error) {
    return abort(memory ? error.what() : "it has too many open files to take shared memory");
  }
  if (running_) board_->begin(*current());
}

// The first member plans the collectives, and a sender its own large messages.
bool Group::needs_own_plan(const Call& call) const {
  if (!spec_.pattern || call.collective() == Collective::kRecv) return false;
  if (call.is_message()) return call.signature.bytes > kEagerBytes && call.peer != member_;
  return member_ == 0 && !ConsistencyCheck::always_carries(call, size());
}

void Group::submit(std::shared_ptr<Call> call) {
  const bool receives = call->collective() == Collective::kRecv;
  if (fault_) {
    const bool salvage = receives && fault_->cause == Fault::Cause::kDied;
    if (!salvage || !mailbox_->take_delivered(call)) context_.finish(*call, fault_);
  } else if (receives) {
    mailbox_->post_receive(std::move(call));
  } else if (call->is_message()) {
    auto found = programs_.find(program_key(*call));
    mailbox_->send(std::move(call), found == programs_.end() ? nullptr : &found->second);
  } else {
    call->number = ++made_;
    calls_.push_back(std::move(call));
  }
}

Header Group::stamp() const {
  return {.group = spec_.id, .call = current()->number, .check = current()->signature.hash()};
}

void Group::start() {
  running_ = true;
  Call& call = *current();
  try {
    call.protect_inputs(member_);
  } catch (const std::bad_alloc&) {
    return abort("it has no memory for a copy of an input that overlaps the output");
  }
  if (board_) board_->begin(call);
  if (!spec_.pattern) return;
  Ride ride = Ride::kNone;
  if (ConsistencyCheck::always_carries(call, size())) {
    ride = Ride::kFolded;
  } else if (auto known = rides_.find(program_key(call)); known != rides_.end()) {
    ride = known->second;
    if (!ConsistencyCheck::can_carry(call, size(), ride)) return abort(kMisfit);
  }
  exchange_.emplace(context_, *spec_.pattern, call, stamp(), member_, size(), ride);
  start_program();
}

// Also replays what came early. Frames for a program that cannot start yet are put back.
void Group::start_program() {
  if (!exchange_) return;
  const Call& call = *current();
  const bool started = executor_ || rider_ || exchange_->carries_data();
  if (auto found = started ? programs_.end() : programs_.find(program_key(call));
      found != programs_.end()) {
    const Program& program = found->second;
    if (program.ride == Ride::kNone) {
      if (!program.fits(call)) return abort(kMisfit);
      executor_.emplace(context_, program, call, stamp());
    } else {
      if (!ConsistencyCheck::can_carry(call, size(), program.ride)) return abort(kMisfit);
      Header header = stamp();
      header.stream = kRiderStream;
      rider_.emplace(context_, *spec_.pattern, call, header, member_, size(), program.ride);
      rides_[found->first] = program.ride;
    }
  }
  for (Frame& frame : std::exchange(early_, {})) receive_for_call(std::move(frame));
}

void Group::stop() {
  executor_.reset();
  rider_.reset();
  exchange_.reset();
  if (board_) board_->stop();
}

void Group::finish_current() {
  stop();
  auto call = std::move(calls_.front());
  calls_.pop_front();
  running_ = false;
  ++finished_;
  if (!(call->signature.flags & Signature::kInternal)) ++counted_;
  context_.finish(*call);
  if (fault_) end_calls();
}

Progress Group::advance_board() {
  try {
    return board_->advance();
  } catch (const std::system_error& error) {
    abort(std::string("it failed in ") + error.what());
    return Progress::kWorked;
  }
}

bool Group::advance() {
  bool worked = !mailbox_->idle() && mailbox_->advance();
  if (mailbox_->mismatch() && !fault_) raise(*mailbox_->mismatch(), nullptr);
  if (!running_ && !calls_.empty()) {
    start();
    worked = true;
  }
  if (!left_after_.empty() && !fault_) check_departures();
  if (!running_ || disputed_since_) return worked;

  bool done = false, mismatched = disputed_call_ == current()->number;
  if (board_) {
    const Progress progress = advance_board();
    worked |= progress == Progress::kWorked;
    done = progress == Progress::kDone;
    mismatched |= progress == Progress::kMismatched;
  } else if (exchange_) {
    worked |= executor_ && executor_->advance();
    done = exchange_->done() && (exchange_->carries_data() || (executor_ && executor_->done()) ||
                                 (rider_ && rider_->done()));
    mismatched |= exchange_->mismatched() || (rider_ && rider_->mismatched());
  }
  if (mismatched) {
    dispute();
  } else if (done) {
    finish_current();
  }
  return worked || done || mismatched;
}

void Group::set_asleep(bool asleep) {
  if (board_) board_->set_asleep(asleep && running_);
}

Placement Group::place(const Header& header) {
  if (header.flags & kMessage) {
    auto sender = member_of_.find(header.source);
    return sender == member_of_.end() ? Placement{} : mailbox_->place(sender->second, header);
  }
  return executor_ && header.call == current()->number ? executor_->place(header) : Placement{};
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
  } else if (header.kind == Kind::kDispute) {
    disputed_call_ = header.call;
    Reader in(frame.bytes());
    sides_[header.source] = {in.text(), in.text()};
    judge(Clock::now());
  } else if (header.flags & kMessage) {
    mailbox_->receive(sender->second, std::move(frame));
  } else {
    receive_for_call(std::move(frame));
  }
}

void Group::receive_for_call(Frame frame) {
  const Header header = frame.header;
  const bool is_current = exchange_ && header.call == current()->number;
  std::optional<ConsistencyCheck>& exchange = header.stream == kRiderStream ? rider_ : exchange_;
  if (is_current && header.kind == Kind::kVerdict && exchange) {
    exchange->receive(std::move(frame));
  } else if (is_current && executor_) {
    executor_->receive(std::move(frame));
  } else if (header.call > finished_ && (!fault_ || is_current)) {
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
    programs_.try_emplace(key, Program::read(program, context_.size));
    return start_program();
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
  auto& pieces = program_pieces_[header.stream];
  pieces[header.offset] = text_of(frame.bytes());
  if (pieces.size() * kEagerBytes < header.call) return;
  std::string program;
  for (const auto& [offset, piece] : pieces) program += piece;
  program_pieces_.erase(header.stream);
  hand_out(member_, header.stream, bytes_of(program));
}

}  // namespace allsum
