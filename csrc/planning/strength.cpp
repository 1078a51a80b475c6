#include "planning/strength.h"

#include <algorithm>
#include <numeric>

namespace allsum::planning {
namespace {

// The pebble game (Lee and Streinu), with fractions. Each vertex has `rate` to spend on its edges.
// An edge is paid for only as far as leaves `rate` between its two ends, so no set of k vertices
// holds more than k - 1 trees' worth. A set that holds just that much is full, and lies within one
// part.
class PebbleGame {
 public:
  PebbleGame(const Graph& graph, const Ints& opposite, double rate)
      : graph_(graph),
        opposite_(opposite),
        rate_(rate),
        epsilon_(rate * 1e-13),
        spare_(graph.size, rate),
        paid_(graph.arc_count()),
        leader_(graph.size),
        via_(graph.size, kUnseen) {
    std::iota(leader_.begin(), leader_.end(), 0);
  }

  void add(int arc, double capacity) {
    const int tail = graph_.tails[arc], head = graph_.heads[arc];
    if (part(tail) == part(head)) return;
    if (!gather(tail, head, rate_ + capacity)) {
      for (const int vertex : reached_) leader_[part(vertex)] = part(tail);
    }
    const double due = std::clamp(spare_[tail] + spare_[head] - rate_, 0.0, capacity);
    spare_[tail] -= paid_[arc] = std::min(due, spare_[tail]);
    spare_[head] -= paid_[opposite_[arc]] = due - paid_[arc];
  }

  int part(int vertex) {
    while (leader_[vertex] != vertex) vertex = leader_[vertex] = leader_[leader_[vertex]];
    return vertex;
  }

  double steps() const { return steps_; }

 private:
  static constexpr int kUnseen = -2, kStart = -1;

  // Has others take over payments until the two vertices have `wanted` to spare, if they can.
  bool gather(int first, int second, double wanted) {
    auto missing = [&] { return wanted - spare_[first] - spare_[second]; };
    for (bool moved = true; missing() > epsilon_;) {
      if (!std::exchange(moved, false)) return false;
      for (const int vertex : reached_) via_[vertex] = kUnseen;
      reached_ = {first, second};
      via_[first] = via_[second] = kStart;
      for (std::size_t index = 0; index < reached_.size() && missing() > epsilon_; ++index) {
        steps_ += graph_.out[reached_[index]].size();
        for (const auto [arc, vertex] : graph_.out[reached_[index]]) {
          if (via_[vertex] != kUnseen || paid_[arc] <= epsilon_) continue;
          if (spare_[vertex] > epsilon_) {
            take_over(arc, std::min(spare_[vertex], missing()));
            moved = true;
            if (missing() <= epsilon_) return true;
          }
          if (spare_[vertex] <= epsilon_) via_[vertex] = arc, reached_.push_back(vertex);
        }
      }
    }
    return true;
  }

  void take_over(int last, double amount) {
    for (int arc = last; arc != kStart; arc = via_[graph_.tails[arc]], ++steps_) {
      if ((amount = std::min(amount, paid_[arc])) <= 0) return;
    }
    for (int arc = last; arc != kStart; arc = via_[graph_.tails[arc]]) {
      paid_[arc] -= amount, paid_[opposite_[arc]] += amount;
      if (via_[graph_.tails[arc]] == kStart) spare_[graph_.tails[arc]] += amount;
    }
    spare_[graph_.heads[last]] -= amount;
  }

  const Graph& graph_;
  const Ints& opposite_;
  const double rate_, epsilon_;
  Floats spare_;
  Floats paid_;  // What each arc's tail pays for its edge.
  Ints leader_, via_, reached_;
  double steps_ = 0;
};

}  // namespace

Ints weakest_partition(const Graph& graph, const Floats& capacity, const Ints& opposite,
                       double rate) {
  constexpr double kMostSteps = 2e8;
  PebbleGame game(graph, opposite, rate);
  for (int vertex = 0; vertex < graph.size && game.steps() < kMostSteps; ++vertex) {
    for (const auto [arc, earlier] : graph.in[vertex]) {
      if (earlier < vertex) game.add(arc, capacity[arc]);
    }
  }
  Ints parts;
  for (int vertex = 0; vertex < graph.size; ++vertex) parts.push_back(game.part(vertex));
  return parts;
}

}  // namespace allsum::planning
