// The cut that limits a collective most.
#pragma once

#include "planning/graph.h"

namespace allsum::planning {

// Returns the set of vertices around one of `sinks` with the least capacity in, per share that
// starts outside it. `shares` has an entry for each host.
Ints starved_side(const Graph& graph, const Floats& capacity, const Floats& shares,
                  const Ints& sinks);

}  // namespace allsum::planning
