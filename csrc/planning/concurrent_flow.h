// Concurrent flow by local search. Each pair of hosts in turn moves data from its costlier paths to
// its cheapest, at prices that grow exponentially with the arcs' loads (gradient projection).
#pragma once

#include "planning/graph.h"

namespace allsum::planning {

class ConcurrentFlow {
 public:
  struct Path {
    Ints arcs;
    double weight;
  };
  struct Pair {
    int source, target;
    double demand;  // For one unit of rate. The paths' weights add up to it.
    std::vector<Path> paths;
  };

  // Starts each pair on one short, wide path. Pairs with the same source should be adjacent.
  ConcurrentFlow(Graph graph, Floats capacity, const Ints& sources, const Ints& targets,
                 const Floats& demands);

  // Gives every pair a turn. A price falls by e when a load falls by 1/`sharpness` of the fullest.
  void sweep(double sharpness);

  double rate() const { return rate_of(loads_, capacity_); }
  double work() const { return work_; }
  const Floats& prices() const { return prices_; }
  const std::vector<Pair>& pairs() const { return pairs_; }

 private:
  template <class Visit>
  void for_each_cheapest(Visit visit);
  void even_out(Pair& pair);
  void shift(Path& from, Path& to);
  void load(int arc, double weight);

  Graph graph_;
  Floats capacity_, loads_, gains_, prices_;
  std::vector<Pair> pairs_;
  double sharpness_ = 0, hop_price_ = 0, work_ = 0;
  Ints uses_;                                // Zero between calls of `shift`.
  std::vector<std::pair<int, int>> change_;  // Arcs, and whether they gain (1) or lose (-1).
};

}  // namespace allsum::planning
