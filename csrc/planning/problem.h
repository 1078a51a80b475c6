// A packing problem, in the words of planning/packing/problems.py, and the trees that it is
// offered.
#pragma once

#include <memory>

#include "planning/graph.h"
#include "planning/tree_heuristics.h"

namespace allsum::planning {

// A tree, and the index in `Problem::directions` of the graph that it is in.
struct Proposal {
  int direction;
  Tree tree;
};

// A share of the buffer, with a tree for each direction. Copies share the trees.
struct Slice {
  double weight;
  int group;
  std::vector<std::shared_ptr<const Tree>> trees;
};

class Problem {
 public:
  // With `opposite`, each arc's reverse, the problem is folded: one tree serves both ways.
  Problem(std::vector<Graph> directions, Ints row_of_arc, Ints opposite);

  bool folded() const { return !opposite_.empty(); }
  int hosts() const { return directions[0].hosts; }

  // Each of these adds to `work`, of which a unit takes about a nanosecond.
  Tree build(int direction, ArcPrices& arc_prices, int root, DepthRule rule, Random& random,
             double& work) const;
  Tree improve(int direction, ArcPrices& arc_prices, const Tree& tree, DepthRule rule, bool reorder,
               Random& random, double& work) const;

  // Offers a tree in each direction for each of `roots`, given a price for each row. The first
  // `exact` are the cheapest there are, if the limit allows. The others trade cost for depth, with
  // random noise on the prices.
  std::vector<Proposal> propose(const Floats& prices, const Ints& roots, int exact, int limit,
                                Random& random, double& work) const;

  Floats by_arc(const Floats& by_row) const;

  const std::vector<Graph> directions;
  const Ints row_of_arc;

 private:
  const Ints opposite_;
};

}  // namespace allsum::planning
