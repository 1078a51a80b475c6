// The planner's graph and trees. Vertices below `hosts` hold ranks; the others are switches,
// which forward but neither add nor copy.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <queue>
#include <span>
#include <utility>
#include <vector>

namespace allsum::planning {

using Ints = std::vector<int>;
using Floats = std::vector<double>;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class T>
using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

// Returns the factor by which `loads` can grow until the fullest link is full.
double rate_of(const Floats& loads, const Floats& capacity);

// An arc, and the vertex at its far end.
struct Step {
  int arc, vertex;
};

// The steps from each vertex, those to switches first.
class Adjacency {
 public:
  Adjacency(int hosts, int size, const Ints& near, const Ints& far);

  std::span<const Step> operator[](int vertex) const {
    return {steps_.data() + starts_[vertex], steps_.data() + starts_[vertex + 1]};
  }

 private:
  Ints starts_;
  std::vector<Step> steps_;
};

struct Graph {
  Graph(int hosts, int size, Ints tails, Ints heads);

  bool is_host(int vertex) const { return vertex < hosts; }
  bool switched() const { return size > hosts; }
  int arc_count() const { return static_cast<int>(tails.size()); }

  int hosts, size;
  Ints tails, heads;
  Adjacency out, in;
};

// A spanning tree of the hosts, directed away from its root. An edge is a path from one host to
// another through switches. `arcs` holds the edges one after another, a parent's before its
// child's.
struct Tree {
  int root = 0;
  int depth = 0;
  Ints arcs;
};

// Calls `visit(parent, child, arcs)` for each edge.
template <class Visit>
void for_each_edge(const Graph& graph, const Tree& tree, Visit visit) {
  const int* first = tree.arcs.data();
  for (const int& arc : tree.arcs) {
    if (!graph.is_host(graph.heads[arc])) continue;
    visit(graph.tails[*first], graph.heads[arc], std::span<const int>(first, &arc + 1));
    first = &arc + 1;
  }
}

// A tree, looked up by host. It borrows the tree's arcs.
struct TreeIndex {
  TreeIndex(const Graph& graph, const Tree& tree);

  Ints order, parent, depth, height;
  std::vector<std::span<const int>> edge;
};

// SplitMix64: unlike the standard distributions, it draws the same numbers on every platform.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  double uniform() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return static_cast<double>((bits ^ bits >> 31) >> 11) * 0x1p-53;
  }
  double uniform(double low, double high) { return low + (high - low) * uniform(); }
  int below(std::size_t count) { return static_cast<int>(uniform() * static_cast<double>(count)); }

  void shuffle(std::span<int> items) {
    for (std::size_t left = items.size(); left > 1; --left) {
      std::swap(items[left - 1], items[below(left)]);
    }
  }

 private:
  std::uint64_t state_;
};

// For each of `roots`, the least depth of a tree.
Ints least_depths(const Graph& graph, const Ints& roots);

}  // namespace allsum::planning
