// Gives each hop of a classical algorithm one path, avoiding the load of the others.
#pragma once

#include "planning/graph.h"

namespace allsum::planning {

// Routes the hops in their order, `passes` times over, and returns the arcs of each. A hop takes
// the least loaded of its shortest paths or, with `detours`, of all paths. An arc of no capacity
// is closed, and a hop that has no path gets an empty one.
std::vector<Ints> route_hops(const Graph& graph, const Floats& capacity, const Ints& sources,
                             const Ints& targets, const Floats& loads, bool detours, int passes);

}  // namespace allsum::planning
