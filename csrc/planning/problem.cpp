#include "planning/problem.h"

#include <numeric>
#include <optional>

#include "planning/arborescence.h"

namespace allsum::planning {

Problem::Problem(std::vector<Graph> directions, Ints row_of_arc, Ints opposite)
    : directions(std::move(directions)),
      row_of_arc(std::move(row_of_arc)),
      opposite_(std::move(opposite)) {}

Tree Problem::build(int direction, ArcPrices& arc_prices, int root, DepthRule rule, Random& random,
                    double& work) const {
  const Graph& graph = directions[direction];
  work += 300 + 80.0 * graph.size + 6.0 * graph.arc_count();
  const Tree tree = grow(graph, arc_prices, root, rule, folded());
  const bool crowded = graph.switched() && arc_prices.rises();
  return improve(direction, arc_prices, tree, rule, !crowded, random, work);
}

Tree Problem::improve(int direction, ArcPrices& arc_prices, const Tree& tree, DepthRule rule,
                      bool reorder, Random& random, double& work) const {
  const Graph& graph = directions[direction];
  work += 500 + 60.0 * graph.size + 3.0 * graph.arc_count();
  Tree result = reattach(graph, arc_prices, tree, rule, reorder, random, work);
  return folded() ? centred(graph, opposite_, std::move(result)) : result;
}

std::vector<Proposal> Problem::propose(const Floats& prices, const Ints& roots, int exact,
                                       int limit, Random& random, double& work) const {
  constexpr double kTieBreak = 1e-10;
  const double typical = std::reduce(prices.begin(), prices.end()) / std::ssize(prices);
  std::vector<Proposal> proposals;
  for (int direction = 0; direction < std::ssize(directions); ++direction) {
    const Graph& graph = directions[direction];
    std::optional<MinArborescence> arborescence;
    if (!folded()) arborescence.emplace(graph, by_arc(prices));
    for (int index = 0; index < std::ssize(roots); ++index) {
      const double noise =
          typical * (index < exact ? kTieBreak : std::pow(10, random.uniform(-3, 0)));
      const DepthRule rule{limit, noise * std::pow(10, random.uniform(-1.5, 0.5))};
      Floats noisy = prices;
      for (double& price : noisy) price += noise * random.uniform();
      ArcPrices arc_prices(row_of_arc, std::move(noisy));
      Tree tree;
      if (arborescence && (index < exact || random.below(2)))
        tree = arborescence->tree(roots[index]);
      if (tree.arcs.empty() || tree.depth > limit) {
        tree = build(direction, arc_prices, roots[index], rule, random, work);
      }
      for (int pass = 0; pass < 2; ++pass) {
        tree = improve(direction, arc_prices, tree, rule, true, random, work);
      }
      proposals.push_back({direction, std::move(tree)});
    }
  }
  return proposals;
}

Floats Problem::by_arc(const Floats& by_row) const {
  Floats values;
  values.reserve(row_of_arc.size());
  for (const int row : row_of_arc) values.push_back(by_row[row]);
  return values;
}

}  // namespace allsum::planning
