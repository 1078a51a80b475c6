#include "engine/mailbox.h"

#include <algorithm>

namespace allsum {
namespace {

// The signature of both ends of a message.
Signature as_sent(const Call& call) {
  Signature signature = call.signature;
  signature.collective = Collective::kSend;
  return signature;
}

}  // namespace

Mailbox::Mailbox(Context& context, std::uint64_t group, std::span<const Rank> members)
    : context_(context), group_(group), ranks_(members) {}

Mailbox::~Mailbox() {
  for (const Envelope& envelope : unmatched_) context_.refund(envelope.frame.header);
}

Header Mailbox::stamp(const Call& call) const {
  return {.flags = kMessage, .group = group_, .call = call.number, .check = as_sent(call).hash()};
}

void Mailbox::send(std::shared_ptr<Call> call, const Program* program) {
  const Rank receiver = ranks_[call->peer];
  const View& input = call->inputs[0];
  call->number = ++correspondents_[call->peer].sent;
  Transfer& transfer = transfers_.emplace_back();
  transfer.call = call;

  Frame frame{stamp(*call)};
  frame.header.kind = Kind::kEnvelope;
  frame.header.offset = call->tag;
  const bool small = input.bytes() <= kEagerBytes &&
                     context_.spend_allowance(receiver, sizeof(Signature) + input.bytes());
  frame.header.flags |= small ? kEager : 0;
  frame.header.length = sizeof(Signature) + (small ? input.bytes() : 0);
  frame.hold(context_.pool.take(frame.header.length));
  std::memcpy(frame.block.get(), &call->signature, sizeof(Signature));
  if (small) input.read(0, input.bytes(), frame.block.get() + sizeof(Signature));
  frame.client = &transfer;
  context_.mesh.send(context_.routes[receiver], std::move(frame));
  if (small) return;
  if (!program || !program->fits(*call)) {
    transfer.direct.nodes = {{.input = 0, .followers = {{context_.routes[receiver], 0, 0}}}};
    program = &transfer.direct;
  }
  transfer.forest.emplace(context_, *program, *call, stamp(*call));
}

bool Mailbox::matches(const Call& call, const Envelope& envelope) {
  return call.tag == envelope.frame.header.offset &&
         (call.peer == kAnyMember || call.peer == envelope.member);
}

void Mailbox::post_receive(std::shared_ptr<Call> call) {
  auto found = std::ranges::find_if(unmatched_, [&](auto& each) { return matches(*call, each); });
  if (found == unmatched_.end()) return posted_.push_back(std::move(call));
  open(std::move(call), std::move(*found));
  unmatched_.erase(found);
}

bool Mailbox::take_delivered(const std::shared_ptr<Call>& call) {
  auto found = std::ranges::find_if(unmatched_, [&](auto& each) { return matches(*call, each); });
  if (found == unmatched_.end() || !(found->frame.header.flags & kEager) ||
      found->signature != as_sent(*call)) {
    return false;
  }
  post_receive(call);
  return true;
}

void Mailbox::sort(Envelope envelope) {
  auto found = std::ranges::find_if(posted_, [&](auto& call) { return matches(*call, envelope); });
  if (found == posted_.end()) return unmatched_.push_back(std::move(envelope));
  auto call = std::move(*found);
  posted_.erase(found);
  open(std::move(call), std::move(envelope));
}

void Mailbox::open(std::shared_ptr<Call> call, Envelope envelope) {
  const Header& header = envelope.frame.header;
  context_.refund(header);
  call->peer = envelope.member;
  call->number = header.call;
  if (envelope.signature != as_sent(*call)) {
    const Signature& sent = envelope.signature;
    const bool opaque = sent.dtype == DType::kBytes;
    const char* type = sent.detail == call->signature.detail ? "the same type" : "another type";
    mismatch_ = {
        .cause = Fault::Cause::kMismatch,
        .ranks = {header.source, context_.rank},
        .sides = {"send of " + describe_elements(sent, sent.bytes, opaque ? type : ""),
                  call->describe()},
        .during = "a message",
    };
    posted_.push_back(std::move(call));  // To fail with the rest.
  } else if (header.flags & kEager) {
    call->outputs[0].write(0, call->signature.bytes, envelope.frame.payload + sizeof(Signature));
    context_.finish(*call);
  } else {
    Transfer& transfer = transfers_.emplace_back();
    transfer.call = call;
    transfer.written = true;
    transfer.direct.nodes = {{.output = 0, .feeder = header.source}};
    transfer.forest.emplace(context_, transfer.direct, *call, stamp(*call));
  }
}

Forest* Mailbox::forest_for(std::uint32_t member, const Header& header) {
  const Collective side = header.kind == Kind::kData ? Collective::kRecv : Collective::kSend;
  for (Transfer& transfer : transfers_) {
    const Call& call = *transfer.call;
    if (call.number == header.call && call.peer == member && call.collective() == side) {
      return transfer.forest ? &*transfer.forest : nullptr;
    }
  }
  return nullptr;
}

Placement Mailbox::place(std::uint32_t member, const Header& header) {
  Forest* forest = forest_for(member, header);
  return forest ? forest->place(header) : Placement{};
}

void Mailbox::receive(std::uint32_t member, Frame frame) {
  const Header header = frame.header;
  if (header.kind != Kind::kEnvelope) {
    if (Forest* forest = forest_for(member, header)) forest->receive(std::move(frame));
    return;
  }
  Signature signature;
  require(header.length >= sizeof signature, "an envelope cut short");
  std::memcpy(&signature, frame.payload, sizeof signature);
  require(static_cast<int>(signature.dtype) < kDTypes, "an unknown type");
  require(header.length - sizeof signature == (header.flags & kEager ? signature.bytes : 0),
          "an envelope of the wrong length");
  Correspondent& sender = correspondents_[member];
  sender.early.try_emplace(header.call, member, signature, std::move(frame));
  while (auto next = sender.early.extract(sender.received + 1)) {
    ++sender.received;
    sort(std::move(next.mapped()));
  }
}

bool Mailbox::advance() {
  return 0 < transfers_.remove_if([&](const Transfer& transfer) {
    const bool done = transfer.written && (!transfer.forest || transfer.forest->done());
    if (done) context_.finish(*transfer.call);
    return done;
  });
}

bool Mailbox::sending() const {
  return std::ranges::any_of(
      transfers_, [](auto& transfer) { return transfer.call->collective() == Collective::kSend; });
}

std::vector<Call*> Mailbox::pending() const {
  std::vector<Call*> calls;
  for (const Transfer& transfer : transfers_) calls.push_back(transfer.call.get());
  for (const auto& call : posted_) calls.push_back(call.get());
  return calls;
}

std::uint64_t Mailbox::sent_to(std::uint32_t member) const {
  auto found = correspondents_.find(member);
  return found == correspondents_.end() ? 0 : found->second.sent;
}

bool Mailbox::stranded(const Call& call, const std::map<std::uint32_t, std::uint64_t>& left) const {
  if (call.collective() == Collective::kSend) return left.contains(call.peer);
  if (call.number != 0) return false;  // Matched: a member finishes its sends before it leaves.
  auto exhausted = [&](const auto& departure) {
    auto found = correspondents_.find(departure.first);
    return (found == correspondents_.end() ? 0 : found->second.received) >= departure.second;
  };
  if (call.peer == kAnyMember) {
    return left.size() + 1 == ranks_.size() && std::ranges::all_of(left, exhausted);
  }
  return left.contains(call.peer) && exhausted(*left.find(call.peer));
}

void Mailbox::fail(const std::shared_ptr<const Fault>& fault) {
  for (Transfer& transfer : transfers_) {
    transfer.forest.reset();
    if (!transfer.written) context_.mesh.forget(&transfer);
    context_.finish(*transfer.call, fault);
  }
  for (const auto& call : posted_) context_.finish(*call, fault);
  transfers_.clear();
  posted_.clear();
}

}  // namespace allsum
