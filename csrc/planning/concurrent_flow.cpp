#include "planning/concurrent_flow.h"

#include <algorithm>

#include "planning/arc_prices.h"
#include "planning/shortest_paths.h"

namespace allsum::planning {

// Calls `visit(pair, arcs)` with each pair's cheapest path as of its source's turn.
template <class Visit>
void ConcurrentFlow::for_each_cheapest(Visit visit) {
  ShortestPaths paths(graph_);
  Floats raised;
  Ints arcs;
  int source = -1;
  for (Pair& pair : pairs_) {
    if (std::exchange(source, pair.source) != pair.source) {
      raised = prices_;
      for (double& price : raised) price += hop_price_;
      paths.search_all(source, raised, true);
      work_ += 80.0 * graph_.size + 6.0 * graph_.arc_count();
    }
    paths.path_to(pair.target, arcs);
    visit(pair, arcs);
    work_ += (50 + 20.0 * std::ssize(arcs)) * std::ssize(pair.paths);
  }
}

ConcurrentFlow::ConcurrentFlow(Graph graph, Floats capacity, const Ints& sources,
                               const Ints& targets, const Floats& demands)
    : graph_(std::move(graph)),
      capacity_(std::move(capacity)),
      loads_(capacity_.size()),
      gains_(capacity_.size()),
      uses_(capacity_.size()) {
  for (std::size_t pair = 0; pair < demands.size(); ++pair) {
    pairs_.push_back({sources[pair], targets[pair], demands[pair], {}});
  }
  for (const double room : capacity_) prices_.push_back(1 / room);
  for_each_cheapest([&](Pair& pair, const Ints& arcs) {
    pair.paths = {{arcs, pair.demand}};
    for (const int arc : arcs) loads_[arc] += pair.demand;
  });
}

void ConcurrentFlow::sweep(double sharpness) {
  constexpr double kHopPrice = 0.1;  // On every arc, so that idle ones do not invite long detours.
  const double gain = sharpness * rate();
  double paid = 0, carried = 0;
  sharpness_ = sharpness;
  for (int arc = 0; arc < graph_.arc_count(); ++arc) {
    gains_[arc] = gain / capacity_[arc];
    load(arc, 0);
    paid += prices_[arc] * loads_[arc], carried += loads_[arc];
  }
  hop_price_ = kHopPrice * paid / carried / sharpness;
  for_each_cheapest([&](Pair& pair, const Ints& arcs) {
    if (std::ranges::find(pair.paths, arcs, &Path::arcs) == pair.paths.end()) {
      pair.paths.push_back({arcs, 0});
    }
    if (pair.paths.size() > 1) even_out(pair);
  });
}

void ConcurrentFlow::even_out(Pair& pair) {
  Path& cheapest = *std::ranges::min_element(pair.paths, {}, [&](const Path& path) {
    double cost = 0;
    for (const int arc : path.arcs) cost += prices_[arc] + hop_price_;
    return cost;
  });
  for (Path& path : pair.paths) {
    if (&path != &cheapest && path.weight > 0) shift(path, cheapest);
  }
  std::erase_if(pair.paths, [](const Path& path) { return path.weight <= 0; });
}

// One step of Newton's method, in which no price rises by more than a factor of e.
void ConcurrentFlow::shift(Path& from, Path& to) {
  for (const int arc : from.arcs) --uses_[arc];
  for (const int arc : to.arcs) ++uses_[arc];
  change_.clear();
  for (const Path* path : {&from, &to}) {
    for (const int arc : path->arcs) {
      if (uses_[arc] != 0) change_.emplace_back(arc, std::exchange(uses_[arc], 0));
    }
  }
  double saving = 0, curvature = 0, most = from.weight;
  for (const auto& [arc, sign] : change_) {
    saving -= sign * (prices_[arc] + hop_price_);
    curvature += prices_[arc] * gains_[arc];
    if (sign > 0) most = std::min(most, 1 / gains_[arc]);
  }
  if (saving <= 0) return;
  const double moved = saving < most * curvature ? saving / curvature : most;
  for (const auto& [arc, sign] : change_) load(arc, sign * moved);
  from.weight -= moved, to.weight += moved;
  work_ += 20.0 * std::ssize(change_);
}

void ConcurrentFlow::load(int arc, double weight) {
  loads_[arc] += weight;
  prices_[arc] = congestion(loads_[arc] * gains_[arc] - sharpness_) / capacity_[arc];
}

}  // namespace allsum::planning
