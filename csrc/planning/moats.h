// The cheapest tree away from every root at once.
//
// Edmonds' algorithm contracts the hosts into nested sets. Each set pays a fee, the cost of its
// cheapest way in less what the sets inside it have paid. The cheapest tree from a root costs the
// fees of the sets without that root. A set finds its way in by searching back through the
// switches, so no table of distances between hosts is built.
#pragma once

#include "planning/graph.h"

namespace allsum::planning {

class Moats {
 public:
  // Every host must be able to reach every other. `graph` must outlive this.
  Moats(const Graph& graph, std::span<const double> prices);

  Floats cost_by_root() const;
  Tree tree(int root) const;
  std::size_t steps() const { return trails_.size(); }  // A measure of the work done.

 private:
  struct Set {
    int parent = -1;
    Ints children;
    double fee = 0;
    int way_in = -1;  // A trail.
  };
  // An arc, and the trail that leads on from it to a host (-1 if it ends at one).
  struct Trail {
    int arc, onward;
  };
  class Contraction;

  Ints path(int trail) const;

  const Graph& graph_;
  std::vector<Set> sets_;  // The hosts, then larger sets; the last holds all.
  std::vector<Trail> trails_;
};

}  // namespace allsum::planning
