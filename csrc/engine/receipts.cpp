#include "engine/receipts.h"

#include <algorithm>
#include <utility>

#include "engine/context.h"

namespace allsum {

void Receipts::note_message(const Route& route) {
  for (std::size_t hop = 0; hop + 1 < route.size(); ++hop)
    unconfirmed_[rank_of(route.back())].since.insert(rank_of(route[hop]));
}

void Receipts::request(Rank receiver, Unconfirmed& messages) {
  messages.before.merge(std::exchange(messages.since, {}));
  messages.serial = ++serial_;
  context_.tell(receiver, {.kind = Kind::kReceiptRequest, .call = messages.serial});
}

void Receipts::request() {
  for (auto& [receiver, messages] : unconfirmed_) {
    if (messages.before.empty()) request(receiver, messages);
  }
}

void Receipts::request_and_await() {
  for (auto& [receiver, messages] : unconfirmed_) {
    request(receiver, messages);
    messages.awaited = true;
  }
}

void Receipts::repeat_requests() {
  for (auto& [receiver, messages] : unconfirmed_) {
    messages.since.merge(std::exchange(messages.before, {}));
    messages.awaited = false;
  }
}

void Receipts::forget_messages() { unconfirmed_.clear(); }

void Receipts::receive(const Header& header) {
  if (header.kind == Kind::kReceiptRequest) {
    owed_[header.source] = std::max(owed_[header.source], header.call);
    return;
  }
  const auto found = unconfirmed_.find(header.source);
  if (found == unconfirmed_.end() || found->second.serial != header.call) return;
  found->second.before.clear();
  if (found->second.since.empty()) unconfirmed_.erase(found);
}

void Receipts::answer(const std::function<bool(Rank)>& still_receiving_from) {
  std::erase_if(owed_, [&](const auto& request) {
    const auto [sender, serial] = request;
    if (still_receiving_from(sender)) return false;
    context_.tell(sender, {.kind = Kind::kReceipt, .call = serial});
    return true;
  });
}

bool Receipts::awaits(Rank receiver) const {
  const auto found = unconfirmed_.find(receiver);
  return found != unconfirmed_.end() && found->second.awaited;
}

std::vector<Rank> Receipts::receivers_behind(Rank relay) const {
  std::vector<Rank> receivers;
  for (const auto& [receiver, messages] : unconfirmed_) {
    if (messages.before.contains(relay) || messages.since.contains(relay))
      receivers.push_back(receiver);
  }
  return receivers;
}

}  // namespace allsum
