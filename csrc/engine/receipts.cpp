#include "engine/receipts.h"

#include <algorithm>
#include <utility>

#include "engine/context.h"

namespace allsum {
namespace {

Fault ended(Rank relay) {
  return {.cause = Fault::Cause::kDied,
          .ranks = {relay},
          .reason = "was relaying messages, and ended before they were confirmed"};
}

}  // namespace

void Receipts::note_message(std::uint64_t group, std::uint64_t number, const Route& route) {
  if (route.size() < 2 || context_.losses.was_told_of(group)) return;
  const std::span relays(route.begin(), route.end() - 1);
  // A send can still finish while its group waits out the grace period of a death.
  for (Hop hop : relays) {
    if (context_.losses.is_dead(rank_of(hop)))
      return context_.losses.note_messages(group, ended(rank_of(hop)));
  }
  Unconfirmed& messages = unconfirmed_[{group, rank_of(route.back())}];
  messages.last_message = std::max(messages.last_message, number);
  for (Hop hop : relays) messages.since.insert(rank_of(hop));
}

void Receipts::send_requests() {
  for (auto& [channel, messages] : unconfirmed_) {
    if (!messages.before.empty()) continue;
    std::swap(messages.before, messages.since);
    messages.serial = ++serial_;
    context_.tell(channel.second, {.kind = Kind::kReceiptRequest,
                                   .group = channel.first,
                                   .call = messages.serial,
                                   .offset = messages.last_message});
  }
}

void Receipts::repeat_requests() {
  for (auto& [channel, messages] : unconfirmed_)
    messages.since.merge(std::exchange(messages.before, {}));
}

void Receipts::relay_ended(Rank relay, const std::function<bool(Rank)>& gone) {
  std::erase_if(unconfirmed_, [&](const auto& entry) {
    const auto& [channel, messages] = entry;
    if (!messages.before.contains(relay) && !messages.since.contains(relay)) return false;
    if (!gone(channel.second)) context_.losses.note_messages(channel.first, ended(relay));
    return true;
  });
}

void Receipts::forget_group(std::uint64_t group) {
  unconfirmed_.erase(unconfirmed_.lower_bound({group, 0}),
                     unconfirmed_.lower_bound({group, context_.size}));
}

void Receipts::receive(const Header& header) {
  const Channel channel{header.group, header.source};
  if (header.kind == Kind::kReceiptRequest) {
    Request& newest = owed_[channel];
    if (header.call > newest.serial) newest = {header.call, header.offset};
    return;
  }
  const auto found = unconfirmed_.find(channel);
  if (found == unconfirmed_.end() || found->second.serial != header.call) return;
  found->second.before.clear();
  if (found->second.since.empty()) unconfirmed_.erase(found);
}

void Receipts::answer(const std::function<bool(Channel, std::uint64_t)>& arrived) {
  std::erase_if(owed_, [&](const auto& entry) {
    const auto& [channel, request] = entry;
    if (!arrived(channel, request.last_message)) return false;
    context_.tell(channel.second,
                  {.kind = Kind::kReceipt, .group = channel.first, .call = request.serial});
    return true;
  });
}

std::set<Rank> Receipts::owing() const {
  std::set<Rank> receivers;
  for (const auto& [channel, messages] : unconfirmed_) receivers.insert(channel.second);
  return receivers;
}

}  // namespace allsum
