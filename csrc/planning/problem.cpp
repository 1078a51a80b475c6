#include "planning/problem.h"

#include <numeric>
#include <optional>

#include "planning/moats.h"

namespace allsum::planning {

Problem::Problem(std::vector<Graph> directions, Ints row_of_arc, Ints opposite)
    : directions(std::move(directions)),
      row_of_arc(std::move(row_of_arc)),
      opposite_(std::move(opposite)) {}

Tree Problem::fresh(int direction, Tariff& tariff, int root, Style style, Random& random,
                    double& work) const {
  const Graph& graph = directions[direction];
  work += 300 + 80.0 * graph.size + 6.0 * graph.arc_count();
  const Tree tree = grow(graph, tariff, root, style, folded());
  const bool crowded = graph.switched() && tariff.rises();
  return refitted(direction, tariff, tree, style, !crowded, random, work);
}

Tree Problem::refitted(int direction, Tariff& tariff, const Tree& tree, Style style, bool reorder,
                       Random& random, double& work) const {
  const Graph& graph = directions[direction];
  work += 500 + 60.0 * graph.size + 3.0 * graph.arc_count();
  Tree result = reattach(graph, tariff, tree, style, reorder, random, work);
  return folded() ? centred(graph, opposite_, std::move(result)) : result;
}

std::vector<Proposal> Problem::propose(const Floats& prices, const Ints& roots, int exact,
                                       int limit, Random& random, double& work) const {
  constexpr double kTieBreak = 1e-10;
  const double typical = std::reduce(prices.begin(), prices.end()) / std::ssize(prices);
  std::vector<Proposal> proposals;
  for (int direction = 0; direction < std::ssize(directions); ++direction) {
    const Graph& graph = directions[direction];
    std::optional<Moats> moats;
    if (!folded()) moats.emplace(graph, by_arc(prices));
    for (int index = 0; index < std::ssize(roots); ++index) {
      const double noise =
          typical * (index < exact ? kTieBreak : std::pow(10, random.uniform(-3, 0)));
      const Style style{limit, noise * std::pow(10, random.uniform(-1.5, 0.5))};
      Floats blurred = prices;
      for (double& price : blurred) price += noise * random.uniform();
      Tariff tariff(row_of_arc, std::move(blurred));
      Tree tree;
      if (moats && (index < exact || random.below(2))) tree = moats->tree(roots[index]);
      if (tree.arcs.empty() || tree.depth > limit) {
        tree = fresh(direction, tariff, roots[index], style, random, work);
      }
      for (int pass = 0; pass < 2; ++pass) {
        tree = refitted(direction, tariff, tree, style, true, random, work);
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
