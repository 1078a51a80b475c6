#include "collectives/point_to_point.h"

#include <algorithm>

namespace allsum {
namespace {

// The hash of a message's signature, which is the same at both its ends.
std::uint32_t signature_hash_of(const Call& call) {
  Signature signature = call.signature;
  signature.collective = Collective::kSend;
  return signature.hash();
}

bool agrees(const Call& call, const Header& header, std::uint64_t bytes) {
  return bytes == call.signature.bytes && header.signature_hash == signature_hash_of(call) &&
         header.stream == static_cast<std::uint32_t>(call.signature.dtype);
}

// The oldest entry with this tag and member, or the end.
auto oldest(auto& entries, std::uint64_t tag, std::uint32_t member) {
  auto found = entries.lower_bound({tag, member, 0});
  const bool fits = found != entries.end() && std::get<0>(found->first) == tag &&
                    std::get<1>(found->first) == member;
  return fits ? found : entries.end();
}

template <class Iterator>
Iterator older(Iterator a, Iterator b, Iterator end) {
  return a == end || (b != end && std::get<2>(b->first) < std::get<2>(a->first)) ? b : a;
}

}  // namespace

void PointToPoint::Transfer::run(const Program& program) {
  executor.emplace(messages.context_, program, *call, messages.stamp(*call));
  executor->owner = owner;
  executor->on_written = [this] { check_done(); };
  executor->start();
}

void PointToPoint::Transfer::envelope_passed() {
  passed = true;
  check_done();
}

void PointToPoint::Transfer::check_done() {
  if (done || !passed || (executor && !executor->done())) return;
  done = true;
  next_done = std::exchange(messages.done_, this);
}

PointToPoint::PointToPoint(Context& context, std::uint64_t group, std::span<const Rank> members)
    : context_(context), group_(group), ranks_(members) {}

PointToPoint::~PointToPoint() {
  for (const auto& [key, envelope] : unmatched_) context_.refund(envelope.frame.header);
}

Header PointToPoint::stamp(const Call& call) const {
  return {.flags = kMessage,
          .group = group_,
          .call = call.number,
          .signature_hash = signature_hash_of(call)};
}

void PointToPoint::send(std::shared_ptr<Call> call, const Program* program) {
  const Rank receiver = ranks_[call->peer];
  const View& input = call->inputs[0];
  call->number = ++peers_[call->peer].sent;
  Transfer& transfer = add_transfer(call);

  Frame frame{stamp(*call)};
  frame.header.kind = Kind::kEnvelope;
  frame.header.stream = static_cast<std::uint32_t>(call->signature.dtype);
  frame.header.offset = call->tag;
  frame.client = &transfer;
  const std::uint64_t bytes = input.bytes();
  if (bytes <= kEagerBytes && context_.spend_allowance(receiver, bytes)) {
    frame.header.flags |= kEager;
    frame.lend(context_.pool, input, 0, bytes);
    return context_.router.send(context_.routes[receiver], std::move(frame));
  }
  frame.header.length = sizeof bytes;
  frame.hold(context_.pool.copy(std::as_bytes(std::span(&bytes, 1))));
  context_.router.send(context_.routes[receiver], std::move(frame));
  if (!program || !program->fits(*call, ranks_.size())) {
    transfer.direct.nodes = {{.input = 0, .bcast_children = {{context_.routes[receiver], 0}}}};
    program = &transfer.direct;
  }
  transfer.run(*program);
}

auto PointToPoint::add_transfer(std::shared_ptr<Call> call) -> Transfer& {
  const TransferKey key{call->collective(), call->peer, call->number};
  return transfers_.try_emplace(key, *this, std::move(call)).first->second;
}

auto PointToPoint::unmatched_for(const Call& call) -> Unmatched::iterator {
  if (call.peer != kAnyMember) return oldest(unmatched_, call.tag, call.peer);
  auto found = unmatched_.end();
  for (auto next = unmatched_.lower_bound({call.tag, 0, 0});
       next != unmatched_.end() && std::get<0>(next->first) == call.tag;
       next = unmatched_.lower_bound({call.tag, next->second.member + 1, 0})) {
    found = older(found, next, unmatched_.end());
  }
  return found;
}

auto PointToPoint::posted_for(std::uint32_t member, const Header& header) -> Posted::iterator {
  if (mismatch_) return posted_.end();  // The receive that differed must not take the next message.
  return older(oldest(posted_, header.offset, member), oldest(posted_, header.offset, kAnyMember),
               posted_.end());
}

void PointToPoint::post(std::shared_ptr<Call> call) {
  ++peers_[call->peer].posted;
  const MatchKey key{call->tag, call->peer, ++order_};
  posted_.emplace(key, std::move(call));
}

void PointToPoint::unpost(Posted::iterator entry) {
  --peers_[std::get<1>(entry->first)].posted;
  posted_.erase(entry);
}

void PointToPoint::post_receive(std::shared_ptr<Call> call) {
  auto found = unmatched_for(*call);
  if (found == unmatched_.end() || mismatch_) return post(std::move(call));
  open(call, std::move(unmatched_.extract(found).mapped()));
  if (mismatch_) post(std::move(call));  // To fail with the rest.
}

bool PointToPoint::take_delivered(const std::shared_ptr<Call>& call) {
  auto found = unmatched_for(*call);
  if (found == unmatched_.end() || mismatch_) return false;
  const Header& header = found->second.frame.header;
  if (!(header.flags & kEager) || !agrees(*call, header, found->second.bytes)) return false;
  post_receive(call);
  return true;
}

void PointToPoint::match(Envelope envelope) {
  auto found = posted_for(envelope.member, envelope.frame.header);
  if (found == posted_.end()) {
    const MatchKey key{envelope.frame.header.offset, envelope.member, ++order_};
    unmatched_.emplace(key, std::move(envelope));
    return;
  }
  open(found->second, std::move(envelope));
  if (!mismatch_) unpost(found);  // Otherwise, as after an exception, it fails with the rest.
}

void PointToPoint::open(const std::shared_ptr<Call>& call, Envelope envelope) {
  const Header& header = envelope.frame.header;
  context_.refund(header);
  call->peer = envelope.member;
  call->number = header.call;
  call->matched = true;
  if (!agrees(*call, header, envelope.bytes)) {
    const auto dtype = static_cast<DType>(header.stream);
    const char* type = dtype == DType::kBytes ? "its own type" : "";
    mismatch_ = {
        .cause = Fault::Cause::kMismatch,
        .ranks = {header.source, context_.rank},
        .sides = {"send of " + describe_elements(dtype, envelope.bytes, type), call->describe()},
        .during = "a message",
        .labels = {"", call->label},
    };
  } else if (header.flags & kEager) {
    call->outputs[0].write(0, envelope.bytes, envelope.frame.payload);
    finish(*call);
  } else {
    Transfer& transfer = add_transfer(call);
    transfer.direct.nodes = {{.output = 0, .bcast_parent = header.source}};
    transfer.run(transfer.direct);
    transfer.envelope_passed();
  }
}

PointToPoint::Transfer* PointToPoint::transfer_for(std::uint32_t member, const Header& header) {
  const Collective side = header.kind == Kind::kCredit ? Collective::kSend : Collective::kRecv;
  auto found = transfers_.find({side, member, header.call});
  return found == transfers_.end() ? nullptr : &found->second;
}

Placement PointToPoint::place(std::uint32_t member, const Header& header) {
  if (header.kind == Kind::kEnvelope) return place_envelope(member, header);
  Transfer* transfer = transfer_for(member, header);
  return transfer && transfer->executor ? transfer->executor->place(header) : Placement{};
}

// A small message whose receive is waiting is matched by its header, and read straight into place.
Placement PointToPoint::place_envelope(std::uint32_t member, const Header& header) {
  Peer& sender = peers_[member];
  if (!(header.flags & kEager) || !header.length || header.call != sender.received + 1) return {};
  auto found = posted_for(member, header);
  if (found == posted_.end() || !agrees(*found->second, header, header.length)) return {};
  std::byte* address = found->second->outputs[0].direct(0);
  if (!address) return {};
  Call& call = *found->second;
  call.peer = member;
  call.matched = true;
  call.number = ++sender.received;
  Transfer& transfer = add_transfer(found->second);
  unpost(found);
  return {address, &transfer};
}

void PointToPoint::receive(std::uint32_t member, Frame frame) {
  const Header header = frame.header;
  if (header.kind != Kind::kEnvelope) {
    Transfer* transfer = transfer_for(member, header);
    if (!transfer || !transfer->executor) return;
    transfer->call->matched = true;
    transfer->executor->receive(std::move(frame));
    return transfer->check_done();
  }
  Peer& sender = peers_[member];
  if (header.length && !frame.payload) {
    transfer_for(member, header)->envelope_passed();
    context_.refund(header);
  } else {
    require(header.stream < kDTypes, "an unknown type");
    const std::uint64_t bytes =
        header.flags & kEager ? header.length : Reader(frame.bytes()).word();
    sender.early.try_emplace(header.call, Envelope{member, bytes, std::move(frame)});
  }
  while (auto next = sender.early.extract(sender.received + 1)) {
    ++sender.received;
    match(std::move(next.mapped()));
  }
}

bool PointToPoint::advance() {
  if (!done_) return false;
  while (done_) {
    const std::shared_ptr<Call> call = std::exchange(done_, done_->next_done)->call;
    transfers_.erase({call->collective(), call->peer, call->number});
    finish(*call);
  }
  return true;
}

void PointToPoint::start_timeout(Call& call) {
  call.timed_index = timed_.size();
  timed_.push_back(&call);
  call.since = Clock::now();
}

void PointToPoint::finish(Call& call) {
  if (call.timed_index < timed_.size() && timed_[call.timed_index] == &call) {
    timed_.back()->timed_index = call.timed_index;
    timed_[call.timed_index] = timed_.back();
    timed_.pop_back();
  }
  context_.finish(call);
}

std::uint64_t PointToPoint::sent_to(std::uint32_t member) const {
  auto found = peers_.find(member);
  return found == peers_.end() ? 0 : found->second.sent;
}

// A receive that is matched is never stranded, since a member finishes its sends before it leaves.
const Call* PointToPoint::stranded(const std::map<std::uint32_t, std::uint64_t>& left) const {
  auto receive_from = [&](std::uint32_t member) -> const Call* {
    auto peer = peers_.find(member);
    if (peer == peers_.end() || peer->second.posted == 0) return nullptr;
    auto names_it = [&](const auto& entry) { return std::get<1>(entry.first) == member; };
    return std::ranges::find_if(posted_, names_it)->second.get();
  };
  std::size_t drained = 0;  // Members whose messages have all arrived.
  for (const auto& [member, messages] : left) {
    auto send = transfers_.lower_bound({Collective::kSend, member, 0});
    if (send != transfers_.end() && send->first < TransferKey{Collective::kSend, member + 1, 0}) {
      return send->second.call.get();
    }
    auto peer = peers_.find(member);
    if ((peer == peers_.end() ? 0 : peer->second.received) < messages) continue;
    ++drained;
    if (const Call* call = receive_from(member)) return call;
  }
  return drained + 1 == ranks_.size() ? receive_from(kAnyMember) : nullptr;
}

void PointToPoint::fail(const std::shared_ptr<const Fault>& fault) {
  if (!transfers_.empty()) context_.router.forget(this);
  for (auto& [key, transfer] : transfers_) {
    transfer.executor.reset();
    context_.finish(*transfer.call, fault);
  }
  while (!posted_.empty()) {
    if (Call& call = *posted_.begin()->second; !call.done) context_.finish(call, fault);
    unpost(posted_.begin());
  }
  transfers_.clear();
  done_ = nullptr;
  timed_.clear();
}

}  // namespace allsum
