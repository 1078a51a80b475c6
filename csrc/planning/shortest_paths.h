// Dijkstra's algorithm. One object serves many searches, and each costs only what it visits.
#pragma once

#include <algorithm>
#include <tuple>

#include "planning/graph.h"

namespace allsum::planning {

// Of equally cheap paths it keeps one with the fewest arcs.
class ShortestPaths {
 public:
  // The best path found to a vertex: its cost, its number of arcs, and the last of them.
  struct Label {
    double cost = kInfinity;
    int length = 0, arc = -1;
  };

  explicit ShortestPaths(const Graph& graph) : graph_(graph), labels_(graph.size) {}

  const Label& operator[](int vertex) const { return labels_[vertex]; }
  const Ints& reached() const { return reached_; }  // In the order of their first labels.

  // Forgets the last search.
  void start(int source) {
    for (const int vertex : reached_) labels_[vertex] = {};
    reached_.clear();
    set(source, {0, 0, -1});
  }

  void set(int vertex, const Label& label) {
    if (labels_[vertex].cost == kInfinity) reached_.push_back(vertex);
    labels_[vertex] = label;
  }

  // Searches until the path to `target` is final, or with -1 until all are. `expand(vertex, relax)`
  // calls `relax(step, price)` for each step that may be taken from `vertex`.
  template <class Expand>
  void search(int source, int target, Expand expand) {
    start(source);
    MinHeap<std::tuple<double, int, int>> heap;
    for (heap.emplace(0, 0, source); !heap.empty();) {
      const auto [cost, length, vertex] = heap.top();
      const Label from = labels_[vertex];
      heap.pop();
      if (target >= 0 && cost >= labels_[target].cost) return;
      if (cost > from.cost || length > from.length) continue;
      expand(vertex, [&](Step step, double price) {
        const Label label{from.cost + price, from.length + 1, step.arc};
        const Label& known = labels_[step.vertex];
        if (std::pair(label.cost, label.length) >= std::pair(known.cost, known.length)) return;
        set(step.vertex, label);
        heap.emplace(label.cost, label.length, step.vertex);
      });
    }
  }

  // Searches the whole graph, given a price for each arc.
  void search_all(int source, const Floats& prices, bool hosts_relay) {
    search(source, -1, [&](int vertex, auto relax) {
      if (!hosts_relay && vertex != source && graph_.is_host(vertex)) return;
      for (const Step step : graph_.out[vertex]) relax(step, prices[step.arc]);
    });
  }

  // Fills `arcs` with the path from the source. It is empty if `vertex` was not reached.
  void path_to(int vertex, Ints& arcs) const {
    arcs.clear();
    for (int arc; (arc = labels_[vertex].arc) >= 0; vertex = graph_.tails[arc]) arcs.push_back(arc);
    std::ranges::reverse(arcs);
  }

 private:
  const Graph& graph_;
  std::vector<Label> labels_;
  Ints reached_;
};

}  // namespace allsum::planning
