#include "planning/hop_routing.h"

#include "planning/shortest_paths.h"

namespace allsum::planning {
namespace {

class HopRouter {
 public:
  HopRouter(const Graph& graph, const Floats& capacity, bool detours)
      : graph_(graph),
        capacity_(capacity),
        detours_(detours),
        load_(capacity.size()),
        onward_(graph.size),
        to_target_(graph.size, -1),
        paths_(graph) {
    for (const double width : capacity) widest_ = std::max(widest_, width);
    // A search need not enter the thousands of hosts that only lead back to their switch.
    for (int head = 0; head < graph.size; ++head) {
      for (const auto [arc, tail] : graph.in[head]) {
        const auto leads_on = [&, from = tail](Step s) {
          return is_open(s.arc) && s.vertex != from;
        };
        if (is_open(arc) && std::ranges::any_of(graph.out[head], leads_on)) {
          onward_[tail].push_back({arc, head});
        }
      }
    }
  }

  // Replaces `path`, which is empty or has carried this hop so far.
  void reroute(Ints& path, int source, int target, double load) {
    for (const int arc : path) load_[arc] -= load;
    for (const auto [arc, tail] : graph_.in[target]) to_target_[tail] = is_open(arc) ? arc : -1;
    if (detours_) {
      paths_.search(source, target, [&](int vertex, auto relax) {
        if (const int arc = to_target_[vertex]; arc >= 0) relax({arc, target}, price(arc, load));
        for (const Step step : onward_[vertex]) relax(step, price(step.arc, load));
      });
    } else {
      search_breadth_first(source, target, load);
    }
    for (const Step step : graph_.in[target]) to_target_[step.vertex] = -1;
    paths_.path_to(target, path);
    for (const int arc : path) load_[arc] += load;
  }

 private:
  // Cost decides between paths of one length.
  void search_breadth_first(int source, int target, double load) {
    const auto length = [&](int vertex) {
      return paths_[vertex].cost < kInfinity ? paths_[vertex].length : graph_.size;
    };
    paths_.start(source);
    for (std::size_t next = 0; next < paths_.reached().size(); ++next) {
      const int vertex = paths_.reached()[next];
      const ShortestPaths::Label from = paths_[vertex];
      if (from.length >= length(target)) return;
      const auto relax = [&](Step step) {
        if (length(step.vertex) <= from.length) return;
        const double cost = from.cost + price(step.arc, load);
        if (cost < paths_[step.vertex].cost)
          paths_.set(step.vertex, {cost, from.length + 1, step.arc});
      };
      if (to_target_[vertex] >= 0) relax({to_target_[vertex], target});
      if (from.length + 1 < length(target)) std::ranges::for_each(onward_[vertex], relax);
    }
  }

  bool is_open(int arc) const { return capacity_[arc] > 0; }

  // A high power stands in for the worst link, and still tells shorter paths from longer.
  double price(int arc, double load) const {
    double busy = (load_[arc] + load) * widest_ / capacity_[arc];
    for (int squaring = 0; squaring < 3; ++squaring) busy *= busy;
    return busy;
  }

  const Graph& graph_;
  const Floats& capacity_;
  const bool detours_;
  double widest_ = 0;
  Floats load_;
  std::vector<std::vector<Step>> onward_;
  Ints to_target_;  // Each vertex's arc to the target, or -1.
  ShortestPaths paths_;
};

}  // namespace

std::vector<Ints> route_hops(const Graph& graph, const Floats& capacity, const Ints& sources,
                             const Ints& targets, const Floats& loads, bool detours, int passes) {
  HopRouter router(graph, capacity, detours);
  std::vector<Ints> paths(sources.size());
  for (int pass = 0; pass < passes; ++pass) {
    for (std::size_t hop = 0; hop < paths.size(); ++hop) {
      router.reroute(paths[hop], sources[hop], targets[hop], loads[hop]);
    }
  }
  return paths;
}

}  // namespace allsum::planning
