// What the groups of one rank share. Like them, it is guarded by the engine's lock.
#pragma once

#include <condition_variable>
#include <unordered_map>

#include "base/tasks.h"
#include "collectives/chunks.h"
#include "collectives/shm/peer_mappings.h"
#include "engine/call.h"
#include "engine/loss_record.h"
#include "engine/receipts.h"
#include "trace/tracer.h"
#include "transport/router.h"

namespace allsum {

class Context {
 public:
  Context(Rank rank, Rank size, std::size_t credit_bytes, Router::Listener& listener);

  const Rank rank, size;
  double cores = 1;  // Those that this rank has to itself: below one if ranks share them.
  Pool pool;
  IoThreads io_threads;
  Tasks tasks{io_threads};
  Router router;
  PeerMappings peer_mappings;
  Tracer tracer;
  LossRecord losses;
  Receipts receipts{*this};
  std::vector<Route> routes;  // For control frames, by rank.

  std::condition_variable changed;  // A call has finished, or a fault or a proposal has come.
  // A completion queue. When a subscribed call finishes, its token moves to `completions`.
  std::unordered_multimap<const Call*, std::uint64_t> subscribed;
  std::vector<std::uint64_t> completions;

  // Groups to abort, by id, for code that runs inside one of their algorithms or tasks.
  std::vector<std::pair<std::uint64_t, Fault>> aborts;

  void tell(Rank peer, const Header& header, Bytes payload = {}) {
    router.send(routes[peer], make_frame(pool, header, payload));
  }

  void finish(Call& call);
  void fail(Call& call, std::uint64_t group, std::shared_ptr<const Fault> fault);
  void note_told(std::uint64_t group, const Fault& fault);  // The user is being given this error.

  // Each peer lets us have so many bytes with it that no call has asked for.
  bool spend_allowance(Rank peer, std::size_t bytes);
  void unspend_allowance(Rank peer, std::size_t bytes);  // For a frame that never left.
  void regain_allowance(Rank peer, std::size_t bytes);
  void refund(const Header& header);  // For each frame that stops waiting for its call.

 private:
  std::size_t allowance_;
  std::vector<std::size_t> spent_, owed_;
};

}  // namespace allsum
