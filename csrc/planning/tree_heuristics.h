// Cheap trees under a limit on depth. The exact problem is NP-hard, so these are heuristics.
#pragma once

#include "planning/arc_prices.h"
#include "planning/graph.h"

namespace allsum::planning {

struct DepthRule {
  int limit;    // On the depth.
  double bias;  // What an edge costs on top of its price, for each level above it.
};

// Prim's algorithm. A host may sink only as far as leaves room for its subtree in a breadth-first
// tree, so growth cannot get stuck; `rule.limit` must allow that tree. With `symmetric` prices,
// no bias and no limit, the result is a cheapest tree.
Tree grow(const Graph& graph, const ArcPrices& arc_prices, int root, DepthRule rule,
          bool symmetric);

// Gives each host in turn its cheapest edge from those before it, leaving room for its subtree.
// On switches a tree may use an arc many times, so there the prices follow the edges chosen,
// and are restored at the end. With `reorder`, the turns are drawn at random. Adds to `work`.
Tree reattach(const Graph& graph, ArcPrices& arc_prices, const Tree& tree, DepthRule rule,
              bool reorder, Random& random, double& work);

// Moves the root to where the tree is shallowest. `opposite` holds each arc's reverse.
Tree centred(const Graph& graph, const Ints& opposite, Tree tree);

}  // namespace allsum::planning
