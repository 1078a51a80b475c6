#include "engine/context.h"

namespace allsum {
namespace {

constexpr std::size_t kAllowanceOfAll = 8 << 20;
constexpr std::size_t kFrameCost = 256;  // What holding even an empty frame costs the receiver.

}  // namespace

Context::Context(Rank rank, Rank size, std::size_t credit_bytes, Router::Listener& listener)
    : rank(rank),
      size(size),
      pool(credit_bytes),
      router(rank, size, pool, listener),
      routes(size),
      allowance_(std::clamp<std::size_t>(kAllowanceOfAll / size, 4 << 10, 1 << 20)),
      spent_(size),
      owed_(size) {}

void Context::fail(Call& call, std::uint64_t group, std::shared_ptr<const Fault> fault) {
  // Nobody may be waiting for a send.
  const bool given_up =
      fault->cause == Fault::Cause::kClosed ||
      (fault->cause == Fault::Cause::kAborted && fault->ranks == std::vector{rank});
  if (call.collective() == Collective::kSend && !given_up) losses.note_messages(group, *fault);
  call.fault = std::move(fault);
  finish(call);
}

void Context::note_told(std::uint64_t group, const Fault& fault) {
  if (fault.cause == Fault::Cause::kClosed) return;
  losses.note_told(group, fault);
  receipts.forget_group(group);
}

void Context::finish(Call& call) {
  tracer.ended(call);
  call.snapshot = std::vector<std::byte>();
  call.done.store(true, std::memory_order_release);
  if (!subscribed.empty()) {
    while (auto entry = subscribed.extract(&call)) completions.push_back(entry.mapped());
  }
  changed.notify_all();
}

bool Context::spend_allowance(Rank peer, std::size_t bytes) {
  if (spent_[peer] + bytes + kFrameCost > allowance_) return false;
  spent_[peer] += bytes + kFrameCost;
  return true;
}

void Context::unspend_allowance(Rank peer, std::size_t bytes) {
  spent_[peer] -= std::min(spent_[peer], bytes + kFrameCost);
}

void Context::regain_allowance(Rank peer, std::size_t bytes) {
  require(bytes <= spent_[peer], "a refund of more than was spent");
  spent_[peer] -= bytes;
}

void Context::refund(const Header& header) {
  if (!(header.flags & kEager)) return;
  std::size_t& owed = owed_[header.source] += header.length + kFrameCost;
  if (owed < allowance_ / 4) return;
  tell(header.source, {.kind = Kind::kRefund, .offset = std::exchange(owed, 0)});
}

}  // namespace allsum
