// A discrete-event simulation of frames that wait for each other, for senders and for links.
//
// A gate passes a chunk on to its streams once every stream into it has delivered that chunk. A
// lane writes its most urgent frames while the kernel has room. They leave in bursts, which an
// arc serves in the order that they come. A switch forwards a first packet without waiting for
// more.
#pragma once

#include "simulator/model.h"

namespace allsum::simulator {

struct Dataflow {
  static constexpr Index kAtOnce = -1;  // The route of a stream that only orders two gates.

  struct Stream {
    Index to, route;
  };
  struct Gate {
    Index rank;
    double bytes;
    Index inputs = 0;
    std::vector<Stream> streams{};
  };

  Index add_gate(Index rank, double bytes) {
    gates.push_back({rank, bytes});
    return gates.size() - 1;
  }
  void connect(Index from, Index to, Index route) {
    gates[from].streams.push_back({to, route});
    ++gates[to].inputs;
  }

  // Returns when the last frame arrives. `lead` is in laps, as collectives/executor.h uses them.
  // Control frames, unlike data, need no credit.
  double run(const Wires& wires, double chunk, std::uint32_t lead, bool needs_credit) const;

  std::vector<Gate> gates;
};

}  // namespace allsum::simulator
