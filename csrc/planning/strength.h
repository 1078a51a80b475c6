// Graph strength: the partition that limits a packing of undirected trees most.
#pragma once

#include "planning/graph.h"

namespace allsum::planning {

// For a duplex graph without switches, in which `opposite` holds each arc's reverse. Returns the
// part of each vertex in a partition with the least crossing capacity less `rate` for each part.
// That is a single part if trees can carry `rate`. If the work is too much, it is any partition.
Ints weakest_partition(const Graph& graph, const Floats& capacity, const Ints& opposite,
                       double rate);

}  // namespace allsum::planning
