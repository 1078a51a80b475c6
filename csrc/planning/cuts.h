// The cut that limits a collective most, and the flow that fills it.
#pragma once

#include "planning/graph.h"

namespace allsum::planning {

// Returns the set of vertices around one of `sinks` with the least capacity in, per share that
// starts outside it. `shares` has an entry for each host.
Ints tightest_side(const Graph& graph, const Floats& capacity, const Floats& shares,
                   const Ints& sinks);

// Returns the flow on each arc when as much as fits of each vertex's `supply` goes to `sink`.
Floats max_flow(const Graph& graph, const Floats& capacity, const Floats& supply, int sink);

}  // namespace allsum::planning
