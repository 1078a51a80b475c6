// Gives each hop of a classical algorithm one path, round the load of the others.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace allsum::classical {

using Path = std::vector<std::int32_t>;  // Arcs.

// An arc of no capacity is closed.
struct Arcs {
  std::int32_t vertex_count;
  std::span<const std::int32_t> tails, heads;
  std::span<const double> capacity;
};

struct Hops {
  std::span<const std::int32_t> sources, targets;
  std::span<const double> loads;
};

// Routes the hops in their order, `passes` times over. Each takes the least loaded of its shortest
// paths or, with `detours`, of all paths. A hop that has no path gets an empty one. Throws
// std::invalid_argument if a number is out of range.
std::vector<Path> route(const Arcs& arcs, const Hops& hops, bool detours, int passes);

}  // namespace allsum::classical
