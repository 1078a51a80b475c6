#include "collectives/point_to_point.h"

#include <algorithm>

namespace allsum {
namespace {

// The hash of a message's signature, which is the same at both its ends.
std::uint32_t check_of(const Call& call) {
  Signature signature = call.signature;
  signature.collective = Collective::kSend;
  return signature.hash();
}

}  // namespace

PointToPoint::PointToPoint(Context& context, std::uint64_t group, std::span<const Rank> members)
    : context_(context), group_(group), ranks_(members) {}

PointToPoint::~PointToPoint() {
  for (const Envelope& envelope : unmatched_) context_.refund(envelope.frame.header);
}

Header PointToPoint::stamp(const Call& call) const {
  return {.flags = kMessage, .group = group_, .call = call.number, .check = check_of(call)};
}

void PointToPoint::send(std::shared_ptr<Call> call, const Program* program) {
  const Rank receiver = ranks_[call->peer];
  const View& input = call->inputs[0];
  call->number = ++correspondents_[call->peer].sent;
  Transfer& transfer = transfers_.emplace_back();
  transfer.call = call;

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
  transfer.forest.emplace(context_, *program, *call, stamp(*call)).start();
}

bool PointToPoint::matches(const Call& call, std::uint32_t member, const Header& header) {
  return call.tag == header.offset && (call.peer == kAnyMember || call.peer == member);
}

bool PointToPoint::agrees(const Call& call, const Header& header, std::uint64_t bytes) {
  return bytes == call.signature.bytes && header.check == check_of(call) &&
         header.stream == static_cast<std::uint32_t>(call.signature.dtype);
}

auto PointToPoint::unmatched_for(const Call& call) -> std::list<Envelope>::iterator {
  return std::ranges::find_if(unmatched_, [&](auto& envelope) {
    return matches(call, envelope.member, envelope.frame.header);
  });
}

auto PointToPoint::posted_for(std::uint32_t member, const Header& header)
    -> std::list<std::shared_ptr<Call>>::iterator {
  if (mismatch_) return posted_.end();  // The receive that differed must not take the next message.
  return std::ranges::find_if(posted_, [&](auto& call) { return matches(*call, member, header); });
}

void PointToPoint::post_receive(std::shared_ptr<Call> call) {
  auto found = unmatched_for(*call);
  if (found == unmatched_.end() || mismatch_) return posted_.push_back(std::move(call));
  open(std::move(call), std::move(*found));
  unmatched_.erase(found);
}

bool PointToPoint::take_delivered(const std::shared_ptr<Call>& call) {
  auto found = unmatched_for(*call);
  if (found == unmatched_.end() || mismatch_ || !(found->frame.header.flags & kEager) ||
      !agrees(*call, found->frame.header, found->bytes)) {
    return false;
  }
  post_receive(call);
  return true;
}

void PointToPoint::sort(Envelope envelope) {
  auto found = posted_for(envelope.member, envelope.frame.header);
  if (found == posted_.end()) return unmatched_.push_back(std::move(envelope));
  auto call = std::move(*found);
  posted_.erase(found);
  open(std::move(call), std::move(envelope));
}

void PointToPoint::open(std::shared_ptr<Call> call, Envelope envelope) {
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
    posted_.push_back(std::move(call));  // To fail with the rest.
  } else if (header.flags & kEager) {
    call->outputs[0].write(0, envelope.bytes, envelope.frame.payload);
    context_.finish(*call);
  } else {
    Transfer& transfer = transfers_.emplace_back();
    transfer.call = call;
    transfer.passed = true;
    transfer.direct.nodes = {{.output = 0, .bcast_parent = header.source}};
    transfer.forest.emplace(context_, transfer.direct, *call, stamp(*call)).start();
  }
}

PointToPoint::Transfer* PointToPoint::transfer_for(std::uint32_t member, const Header& header) {
  const Collective side = header.kind == Kind::kCredit ? Collective::kSend : Collective::kRecv;
  auto found = std::ranges::find_if(transfers_, [&](const Transfer& transfer) {
    const Call& call = *transfer.call;
    return call.number == header.call && call.peer == member && call.collective() == side;
  });
  return found == transfers_.end() ? nullptr : &*found;
}

Placement PointToPoint::place(std::uint32_t member, const Header& header) {
  if (header.kind == Kind::kEnvelope) return place_envelope(member, header);
  Transfer* transfer = transfer_for(member, header);
  return transfer && transfer->forest ? transfer->forest->place(header) : Placement{};
}

// A small message whose receive is waiting is matched by its header, and read straight into place.
Placement PointToPoint::place_envelope(std::uint32_t member, const Header& header) {
  Correspondent& sender = correspondents_[member];
  if (!(header.flags & kEager) || !header.length || header.call != sender.received + 1) return {};
  auto found = posted_for(member, header);
  if (found == posted_.end() || !agrees(**found, header, header.length)) return {};
  std::byte* address = (*found)->outputs[0].direct(0);
  if (!address) return {};
  Transfer& transfer = transfers_.emplace_back();
  transfer.call = std::move(*found);
  posted_.erase(found);
  transfer.call->peer = member;
  transfer.call->matched = true;
  transfer.call->number = ++sender.received;
  return {address, &transfer};
}

void PointToPoint::receive(std::uint32_t member, Frame frame) {
  const Header header = frame.header;
  if (header.kind != Kind::kEnvelope) {
    Transfer* transfer = transfer_for(member, header);
    if (!transfer || !transfer->forest) return;
    transfer->call->matched = true;
    return transfer->forest->receive(std::move(frame));
  }
  Correspondent& sender = correspondents_[member];
  if (header.length && !frame.payload) {
    transfer_for(member, header)->passed = true;
    context_.refund(header);
  } else {
    require(header.stream < kDTypes, "an unknown type");
    const std::uint64_t bytes =
        header.flags & kEager ? header.length : Reader(frame.bytes()).word();
    sender.early.try_emplace(header.call, Envelope{member, bytes, std::move(frame)});
  }
  while (auto next = sender.early.extract(sender.received + 1)) {
    ++sender.received;
    sort(std::move(next.mapped()));
  }
}

bool PointToPoint::advance() {
  return 0 < transfers_.remove_if([&](const Transfer& transfer) {
    const bool done = transfer.passed && (!transfer.forest || transfer.forest->done());
    if (done) context_.finish(*transfer.call);
    return done;
  });
}

bool PointToPoint::sending() const {
  return std::ranges::any_of(
      transfers_, [](auto& transfer) { return transfer.call->collective() == Collective::kSend; });
}

std::vector<Call*> PointToPoint::pending() const {
  std::vector<Call*> calls;
  for (const Transfer& transfer : transfers_) calls.push_back(transfer.call.get());
  for (const auto& call : posted_) calls.push_back(call.get());
  return calls;
}

std::uint64_t PointToPoint::sent_to(std::uint32_t member) const {
  auto found = correspondents_.find(member);
  return found == correspondents_.end() ? 0 : found->second.sent;
}

bool PointToPoint::stranded(const Call& call,
                            const std::map<std::uint32_t, std::uint64_t>& left) const {
  if (call.collective() == Collective::kSend) return left.contains(call.peer);
  if (call.matched) return false;  // A member finishes its sends before it leaves.
  auto exhausted = [&](const auto& departure) {
    auto found = correspondents_.find(departure.first);
    return (found == correspondents_.end() ? 0 : found->second.received) >= departure.second;
  };
  if (call.peer == kAnyMember) {
    return left.size() + 1 == ranks_.size() && std::ranges::all_of(left, exhausted);
  }
  return left.contains(call.peer) && exhausted(*left.find(call.peer));
}

void PointToPoint::fail(const std::shared_ptr<const Fault>& fault) {
  for (Transfer& transfer : transfers_) {
    transfer.forest.reset();
    if (!transfer.passed) context_.router.forget(&transfer);
    context_.finish(*transfer.call, fault);
  }
  for (const auto& call : posted_) context_.finish(*call, fault);
  transfers_.clear();
  posted_.clear();
}

}  // namespace allsum
