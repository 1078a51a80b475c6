#include "planning/cuts.h"

#include <algorithm>

namespace allsum::planning {
namespace {

// Augments flow to a sink from the nearest vertices that have some supply left, so that the search
// stays local once most vertices supply without limit.
class MaxFlow {
 public:
  MaxFlow(const Graph& graph, const Floats& capacity)
      : graph_(graph), capacity_(capacity), onward_(graph.size, kUnseen) {}

  // Returns the sink's side of a minimum cut, or nothing if `wanted` can flow to it.
  Ints min_cut(Floats supply, int sink, double wanted) {
    room_ = capacity_;
    flow_.assign(capacity_.size(), 0);
    wanted -= supply[sink];
    for (bool pushed = true; wanted > 0;) {
      if (!pushed) return queue_;
      pushed = false;
      for (const int vertex : queue_) onward_[vertex] = kUnseen;
      queue_ = {sink};
      onward_[sink] = kSink;
      auto reach = [&](int edge, int vertex) {
        if (wanted <= 0 || onward_[vertex] != kUnseen || room(edge) <= 0) return;
        if (supply[vertex] > 0) {
          const double amount = push(edge, supply[vertex]);
          supply[vertex] -= amount, wanted -= amount, pushed = true;
        }
        if (supply[vertex] == 0) onward_[vertex] = edge, queue_.push_back(vertex);
      };
      for (std::size_t index = 0; index < queue_.size() && wanted > 0; ++index) {
        const int vertex = queue_[index];
        for (const Step step : graph_.in[vertex]) reach(2 * step.arc, step.vertex);
        for (const Step step : graph_.out[vertex]) reach(2 * step.arc + 1, step.vertex);
      }
    }
    return {};
  }

  const Floats& flow() const { return flow_; }

 private:
  static constexpr int kUnseen = -2, kSink = -1;

  // Edge 2a runs along arc a, and edge 2a + 1 takes flow back.
  double& room(int edge) { return (edge & 1 ? flow_ : room_)[edge / 2]; }
  int next(int edge) const { return onward_[(edge & 1 ? graph_.tails : graph_.heads)[edge / 2]]; }

  double push(int first, double amount) {
    for (int edge = first; edge != kSink && amount > 0; edge = next(edge)) {
      amount = std::min(amount, room(edge));
    }
    for (int edge = first; edge != kSink && amount > 0; edge = next(edge)) {
      room(edge) -= amount, room(edge ^ 1) += amount;
    }
    return amount;
  }

  const Graph& graph_;
  const Floats& capacity_;
  Floats room_, flow_;
  Ints onward_, queue_;
};

double entering_per_share(const Graph& graph, const Floats& capacity, const Floats& shares,
                          const Ints& side) {
  std::vector<char> inside(graph.size);
  for (const int vertex : side) inside[vertex] = true;
  double entering = 0, needed = 0;
  for (const int vertex : side) {
    for (const auto [arc, tail] : graph.in[vertex]) entering += inside[tail] ? 0 : capacity[arc];
  }
  for (int host = 0; host < graph.hosts; ++host) needed += inside[host] ? 0 : shares[host];
  return needed > 0 ? entering / needed : kInfinity;
}

}  // namespace

Ints tightest_side(const Graph& graph, const Floats& capacity, const Floats& shares,
                   const Ints& sinks) {
  double rate = kInfinity;
  Ints tightest;
  auto tighten = [&](const Ints& side) {
    const double ratio = entering_per_share(graph, capacity, shares, side);
    if (ratio >= rate) return false;
    rate = ratio, tightest = side;
    return true;
  };
  for (const int sink : sinks) tighten({sink});
  MaxFlow flow(graph, capacity);
  std::vector<char> filled(graph.size);
  for (const int sink : sinks) {
    // Dinkelbach's method: each cut that cannot carry the rate gives the next, lower rate.
    for (bool lowered = rate < kInfinity; lowered;) {
      // No tighter cut has an earlier sink inside, so those may supply without limit.
      Floats supply(graph.size);
      for (int host = 0; host < graph.hosts; ++host) {
        supply[host] = filled[host] ? kInfinity : shares[host] * rate;
      }
      const Ints side = flow.min_cut(std::move(supply), sink, rate * (1 - 1e-12));
      lowered = !side.empty() && tighten(side);
    }
    filled[sink] = true;
  }
  return tightest;
}

Floats max_flow(const Graph& graph, const Floats& capacity, const Floats& supply, int sink) {
  MaxFlow flow(graph, capacity);
  flow.min_cut(supply, sink, kInfinity);
  return flow.flow();
}

}  // namespace allsum::planning
