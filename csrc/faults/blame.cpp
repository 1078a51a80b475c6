#include "faults/blame.h"

#include <algorithm>

namespace allsum {
namespace {

using Statuses = std::span<const Status* const>;

void add_awaited(const GroupStatus& waiter, Statuses statuses, std::set<Rank>& awaited) {
  awaited.insert(waiter.peers.begin(), waiter.peers.end());
  for (Rank member : waiter.members) {
    auto has_called = [&](const GroupStatus& group) {
      return group.id == waiter.id && group.made >= waiter.awaited;
    };
    if (!statuses[member] || std::ranges::none_of(*statuses[member], has_called)) {
      awaited.insert(member);
    }
  }
}

// A rank behind a stopped relay cannot be heard either, but is not to blame.
Rank first_silent_on(const Route& route, Rank last, Statuses statuses) {
  auto found = std::ranges::find_if(route, [&](Hop hop) { return !statuses[rank_of(hop)]; });
  return found == route.end() ? last : rank_of(*found);
}

}  // namespace

void write_status(Writer& out, const Status& status) {
  out.word(status.size());
  for (const GroupStatus& group : status) {
    out.word(group.id).word(group.made).word(group.awaited);
    out.numbers(group.members).numbers(group.peers);
  }
}

Status read_status(Reader& in, Rank size) {
  Status status;
  for (std::size_t left = in.count(); left > 0; --left) {
    status.push_back({in.word(), in.word(), in.word(), in.numbers(size), in.numbers(size)});
  }
  return status;
}

Fault blame(const GroupStatus& waiter, Statuses statuses, std::span<const Rank> relays,
            std::span<const Route> routes) {
  std::set<Rank> direct, silent, absent;
  add_awaited(waiter, statuses, direct);
  std::set<Rank> seen = direct;
  for (std::vector<Rank> open(direct.begin(), direct.end()); !open.empty();) {
    const Rank rank = open.back();
    open.pop_back();
    if (!statuses[rank]) {
      silent.insert(first_silent_on(routes[rank], rank, statuses));
      continue;
    }
    std::set<Rank> awaited;
    for (const GroupStatus& group : *statuses[rank]) add_awaited(group, statuses, awaited);
    if (awaited.empty()) absent.insert(rank);
    for (Rank next : awaited) {
      if (seen.insert(next).second) open.push_back(next);
    }
  }
  if (silent.empty() && absent.empty()) {
    for (Rank relay : relays) {
      if (!statuses[relay]) silent.insert(first_silent_on(routes[relay], relay, statuses));
    }
  }
  Fault fault{.cause = Fault::Cause::kTimeout};
  auto name = [&](const std::set<Rank>& ranks, const char* state) {
    fault.ranks.insert(fault.ranks.end(), ranks.begin(), ranks.end());
    fault.sides.resize(fault.ranks.size(), state);
  };
  name(silent, "silent");
  name(absent, "absent");
  if (fault.ranks.empty()) name(direct, "blocked");
  return fault;
}

}  // namespace allsum
