#include "planning/hop_routing.h"

#include <algorithm>
#include <limits>
#include <queue>
#include <stdexcept>
#include <utility>

namespace allsum::classical {
namespace {

using Index = std::int32_t;

class HopRouter {
 public:
  HopRouter(const Arcs& arcs, bool detours)
      : arcs_(arcs),
        detours_(detours),
        load_(arcs.tails.size()),
        onward_(arcs.vertex_count),
        entering_(arcs.vertex_count),
        labels_(arcs.vertex_count),
        closing_(arcs.vertex_count, -1) {
    std::vector<Index> exits(arcs.vertex_count), last_head(arcs.vertex_count);
    for (std::size_t arc = 0; arc < load_.size(); ++arc) {
      if (arcs.capacity[arc] <= 0) continue;
      widest_ = std::max(widest_, arcs.capacity[arc]);
      entering_[arcs.heads[arc]].push_back(arc);
      ++exits[arcs.tails[arc]];
      last_head[arcs.tails[arc]] = arcs.heads[arc];
    }
    // A search need not enter the thousands of hosts that only lead back to their switch.
    for (Index head = 0; head < arcs.vertex_count; ++head) {
      for (Index arc : entering_[head]) {
        const Index tail = arcs.tails[arc];
        if (exits[head] > 1 || last_head[head] != tail) onward_[tail].push_back(arc);
      }
    }
  }

  void add(const Path& path, double load) {
    for (Index arc : path) load_[arc] += load;
  }

  Path find(Index source, Index target, double load) {
    for (Index arc : entering_[target]) closing_[arcs_.tails[arc]] = arc;
    relax(source, {0, -1, 0.0});
    if (detours_) {
      search_cheapest(source, target, load);
    } else {
      search_shortest(target, load);
    }
    for (Index arc : entering_[target]) closing_[arcs_.tails[arc]] = -1;
    Path path;
    for (Index arc = labels_[target].arc; arc >= 0; arc = labels_[arcs_.tails[arc]].arc) {
      path.push_back(arc);
    }
    std::ranges::reverse(path);
    for (Index vertex : touched_) labels_[vertex] = {};
    touched_.clear();
    return path;
  }

 private:
  struct Label {
    Index length = std::numeric_limits<Index>::max(), arc = -1;
    double cost = 0;
  };

  // Breadth first, with `touched_` as the queue. Cost decides between paths of one length.
  void search_shortest(Index target, double load) {
    const Label& best = labels_[target];
    for (std::size_t next = 0; next < touched_.size(); ++next) {
      const Index vertex = touched_[next];
      const Label from = labels_[vertex];
      if (from.length >= best.length) return;
      const auto cross = [&](Index arc) {
        const Index head = arcs_.heads[arc];
        if (labels_[head].length <= from.length) return;
        relax(head, {from.length + 1, arc, from.cost + price(arc, load)});
      };
      if (closing_[vertex] >= 0) cross(closing_[vertex]);
      if (from.length + 1 < best.length) std::ranges::for_each(onward_[vertex], cross);
    }
  }

  // Dijkstra's algorithm. Every length is zero.
  void search_cheapest(Index source, Index target, double load) {
    const Label& best = labels_[target];
    std::priority_queue<std::pair<double, Index>> heap;
    for (heap.emplace(0.0, source); !heap.empty();) {
      const double cost = -heap.top().first;
      const Index vertex = heap.top().second;
      heap.pop();
      if (best.length == 0 && cost >= best.cost) return;
      if (cost > labels_[vertex].cost) continue;
      const auto cross = [&](Index arc) {
        const Label label{0, arc, cost + price(arc, load)};
        if (relax(arcs_.heads[arc], label)) heap.emplace(-label.cost, arcs_.heads[arc]);
      };
      if (closing_[vertex] >= 0) cross(closing_[vertex]);
      std::ranges::for_each(onward_[vertex], cross);
    }
  }

  bool relax(Index vertex, const Label& label) {
    Label& known = labels_[vertex];
    if (std::pair(label.length, label.cost) >= std::pair(known.length, known.cost)) return false;
    if (known.length == Label{}.length) touched_.push_back(vertex);
    known = label;
    return true;
  }

  // A high power stands in for the worst link, and still tells shorter paths from longer.
  double price(Index arc, double load) const {
    double busy = (load_[arc] + load) * widest_ / arcs_.capacity[arc];
    for (int squaring = 0; squaring < 3; ++squaring) busy *= busy;
    return busy;
  }

  const Arcs& arcs_;
  bool detours_;
  double widest_ = 0;
  std::vector<double> load_;
  std::vector<std::vector<Index>> onward_, entering_;
  std::vector<Label> labels_;
  std::vector<Index> closing_;  // Each vertex's arc to the target.
  std::vector<Index> touched_;
};

void check(const Arcs& arcs, const Hops& hops) {
  bool good = arcs.heads.size() == arcs.tails.size() && arcs.capacity.size() == arcs.tails.size() &&
              hops.targets.size() == hops.sources.size() &&
              hops.loads.size() == hops.sources.size();
  for (auto vertices : {arcs.tails, arcs.heads, hops.sources, hops.targets}) {
    for (Index vertex : vertices) good = good && vertex >= 0 && vertex < arcs.vertex_count;
  }
  if (!good) throw std::invalid_argument("an arc or a hop ends at no vertex");
}

}  // namespace

std::vector<Path> route(const Arcs& arcs, const Hops& hops, bool detours, int passes) {
  check(arcs, hops);
  HopRouter router(arcs, detours);
  std::vector<Path> paths(hops.sources.size());
  for (int pass = 0; pass < passes; ++pass) {
    for (std::size_t hop = 0; hop < paths.size(); ++hop) {
      router.add(paths[hop], -hops.loads[hop]);
      paths[hop] = router.find(hops.sources[hop], hops.targets[hop], hops.loads[hop]);
      router.add(paths[hop], hops.loads[hop]);
    }
  }
  return paths;
}

}  // namespace allsum::classical
