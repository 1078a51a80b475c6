#include "planning/graph.h"

#include <algorithm>
#include <numeric>

namespace allsum::planning {

double rate_of(const Floats& loads, const Floats& capacity) {
  double fullest = 0;
  for (std::size_t index = 0; index < loads.size(); ++index) {
    fullest = std::max(fullest, loads[index] / capacity[index]);
  }
  return 1 / fullest;
}

Adjacency::Adjacency(int hosts, int size, const Ints& near, const Ints& far)
    : starts_(size + 1), steps_(near.size()) {
  for (const int vertex : near) ++starts_[vertex + 1];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  Ints next = starts_;
  for (const bool to_host : {false, true}) {
    for (int arc = 0; arc < std::ssize(near); ++arc) {
      if ((far[arc] < hosts) == to_host) steps_[next[near[arc]]++] = {arc, far[arc]};
    }
  }
}

Graph::Graph(int hosts, int size, Ints arc_tails, Ints arc_heads)
    : hosts(hosts),
      size(size),
      tails(std::move(arc_tails)),
      heads(std::move(arc_heads)),
      out(hosts, size, tails, heads),
      in(hosts, size, heads, tails) {}

TreeIndex::TreeIndex(const Graph& graph, const Tree& tree)
    : parent(graph.hosts, -1), depth(graph.hosts), height(graph.hosts), edge(graph.hosts) {
  order.reserve(graph.hosts);
  order.push_back(tree.root);
  for_each_edge(graph, tree, [&](int above, int host, std::span<const int> arcs) {
    order.push_back(host);
    parent[host] = above;
    depth[host] = depth[above] + 1;
    edge[host] = arcs;
  });
  for (std::size_t index = order.size() - 1; index > 0; --index) {
    const int host = order[index];
    height[parent[host]] = std::max(height[parent[host]], height[host] + 1);
  }
}

Ints least_depths(const Graph& graph, const Ints& roots) {
  Ints depths, seen_from(graph.size, -1), level, next;
  for (const int root : roots) {
    int depth = 0, waiting = graph.hosts - 1;
    seen_from[root] = root;
    for (level = {root}; waiting > 0 && !level.empty(); ++depth, level.swap(next)) {
      next.clear();
      for (std::size_t index = 0; index < level.size() && waiting > 0; ++index) {
        for (const auto [arc, head] : graph.out[level[index]]) {
          if (std::exchange(seen_from[head], root) == root) continue;
          (graph.is_host(head) ? next : level).push_back(head);
          waiting -= graph.is_host(head);
        }
      }
    }
    depths.push_back(depth);
  }
  return depths;
}

}  // namespace allsum::planning
