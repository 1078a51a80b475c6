#include "simulator/model.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace allsum::simulator {
namespace {

void check(Index rank_count, const Topology::Arcs& arcs, const Topology::Routes& routes) {
  auto within = [](std::span<const Index> values, Index least, std::size_t stop) {
    return std::ranges::all_of(values,
                               [&](Index i) { return i >= least && std::cmp_less(i, stop); });
  };
  const std::size_t count = arcs.capacity.size();
  if (arcs.latency.size() != count || arcs.relay.size() != count ||
      routes.targets.size() != routes.sources.size() ||
      routes.offsets.size() != routes.sources.size() + 1 ||
      !std::ranges::is_sorted(routes.offsets) ||
      !within(routes.offsets, 0, routes.arcs.size() + 1) || !within(routes.arcs, 0, count) ||
      !within(arcs.relay, -1, rank_count) || !within(routes.sources, 0, rank_count) ||
      !within(routes.targets, 0, rank_count)) {
    throw std::invalid_argument("a route leaves its network");
  }
}

}  // namespace

Topology::Topology(Index rank_count, const Arcs& arcs, const Routes& given)
    : rank_count(rank_count) {
  check(rank_count, arcs, given);
  for (double capacity : arcs.capacity) goodput.push_back(capacity * kGoodput);
  std::map<std::tuple<Index, Index, std::vector<Index>>, Index> known;
  auto add_lane = [&](Route& route, Index from, Index to, std::vector<Index> crossed) {
    const auto [found, fresh] = known.try_emplace({from, to, crossed}, lanes.size());
    if (fresh) {
      Lane& lane = lanes.emplace_back(Lane{from, std::move(crossed), 0, INFINITY});
      for (Index arc : lane.arcs) {
        lane.latency += arcs.latency[arc];
        lane.bandwidth = std::min(lane.bandwidth, goodput[arc]);
      }
    }
    route.lanes.push_back(found->second);
    route.flight_s += lanes[found->second].flight_s();
  };
  for (std::size_t i = 0; i < given.sources.size(); ++i) {
    Route route{given.sources[i], given.targets[i], {}};
    Index at = route.source;
    std::vector<Index> crossed;
    for (Index place = given.offsets[i]; place < given.offsets[i + 1]; ++place) {
      crossed.push_back(given.arcs[place]);
      const Index relay = arcs.relay[crossed.back()];
      if (relay < 0 || place + 1 == given.offsets[i + 1]) continue;
      add_lane(route, std::exchange(at, relay), relay, std::exchange(crossed, {}));
    }
    add_lane(route, at, route.target, std::move(crossed));
    routes.push_back(std::move(route));
  }
}

Sweep::Sweep(std::span<const Run> runs, std::size_t trees)
    : starting_(trees + 1), stopping_(trees + 1), places_(runs.size()) {
  for (std::size_t i = 0; i < runs.size(); ++i) {
    starting_[runs[i].first].push_back(i);
    stopping_[runs[i].stop].push_back(i);
  }
}

std::span<const Index> Sweep::next() {
  for (Index run : stopping_[tree_]) {
    live_[places_[live_.back()] = places_[run]] = live_.back();
    live_.pop_back();
  }
  for (Index run : starting_[tree_++]) {
    places_[run] = live_.size();
    live_.push_back(run);
  }
  return live_;
}

}  // namespace allsum::simulator
