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
  // An error about one group's calls, such as a mismatch, tells of no loss elsewhere.
  const auto is_dead = [&](Rank named) { return dead.contains(named); };
  if (fault->cause == Fault::Cause::kLinkLost) {
    reported_losses = SIZE_MAX;  // The link's other lanes will follow. Recovery resets this.
  } else if (fault->cause != Fault::Cause::kMismatch &&
             std::ranges::any_of(fault->ranks, is_dead)) {
    reported_losses = std::max(reported_losses, losses.size());
  }
  if (fault->cause != Fault::Cause::kClosed) receipts.forget_group(group);
  call.fault = std::move(fault);
  finish(call);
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
