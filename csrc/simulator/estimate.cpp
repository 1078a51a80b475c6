// A plan's time, where there are too many frames to follow.
//
// Each edge has a level: its step, or else how many edges come before it. A chunk crosses an edge
// together with one chunk of every other edge of that level, and so waits for them on shared arcs.
// That gives each edge a head, the time before its first chunk can leave, and a tail, the time
// that its last chunk still needs. No arc is done before the least head, the bytes and the least
// tail of any range of its levels have passed, and no tree before its chunks have gone its longest
// way. The estimate is the latest of those times.
#include <algorithm>
#include <cmath>

#include "engine/chunks.h"
#include "simulator/model.h"

namespace allsum::simulator {
namespace {

constexpr std::size_t kMostCells = 1 << 21;  // Beyond that, neighbouring levels share a band.

struct Edge {
  Index from, to, route, step;  // Gates: a rank in the reduce phase, or the count of ranks more.
  Index level = 0;
};

// Gives each tree's edges so that all into a gate come before any out of it.
class Walk {
 public:
  Walk(const Wires& wires, const Workload& work)
      : wires_(wires),
        work_(work),
        reduce_(work.reduce, work.bytes.size()),
        broadcast_(work.broadcast, work.bytes.size()),
        outer_(wires.rank_count),
        inner_(wires.rank_count),
        levels_(2 * wires.rank_count) {
    for (const Route& route : wires.routes) ends_.emplace_back(route.source, route.target);
    for (const Run& run : work.reduce) first_broadcast_ = std::max(first_broadcast_, run.step + 1);
  }

  template <class Visit>
  void each_tree(Visit visit) {
    for (std::size_t tree = 0; tree < work_.bytes.size(); ++tree) {
      const auto inward = reduce_.next(), outward = broadcast_.next();
      if (work_.bytes[tree] == 0) continue;
      edges_.clear();
      add(work_.reduce, inward, work_.roots[tree], true);
      add(work_.broadcast, outward, work_.roots[tree], false);
      for (const Edge& edge : edges_) levels_[edge.from] = levels_[edge.to] = 0;
      for (Edge& edge : edges_) {
        edge.level = std::max(levels_[edge.from], edge.step);
        levels_[edge.to] = std::max(levels_[edge.to], edge.level + 1);
      }
      visit(work_.bytes[tree], std::span<const Edge>(edges_));
    }
  }

 private:
  // Peels the tree from its leaves.
  void add(std::span<const Run> runs, std::span<const Index> live, Index root, bool inward) {
    auto ends = [&](Index run) {
      const auto [source, target] = ends_[runs[run].route];
      return inward ? std::pair(source, target) : std::pair(target, source);
    };
    auto gate = [&](Index rank) {
      return inward || rank == root ? rank : rank + wires_.rank_count;
    };
    for (Index run : live) inner_[ends(run).first] = inner_[ends(run).second] = -1;
    for (Index run : live) outer_[ends(run).first] = outer_[ends(run).second] = 0;
    for (Index run : live) {
      inner_[ends(run).first] = run;
      ++outer_[ends(run).second];
    }
    const std::size_t first = edges_.size();
    for (Index start : live) {
      for (Index rank = ends(start).first; outer_[rank] == 0 && inner_[rank] >= 0;) {
        const Run& run = runs[inner_[rank]];
        const auto [source, target] = ends_[run.route];
        const Index step = inward || run.step < 0 ? run.step : first_broadcast_ + run.step;
        edges_.push_back({gate(source), gate(target), run.route, step});
        outer_[rank] = -1;
        --outer_[rank = inward ? target : source];
      }
    }
    if (!inward) std::reverse(edges_.begin() + first, edges_.end());
  }

  const Wires& wires_;
  const Workload& work_;
  Sweep reduce_, broadcast_;
  std::vector<std::pair<Index, Index>> ends_;
  Index first_broadcast_ = 0;
  // By rank: how many of its edges away from the root are left, and its run towards the root.
  std::vector<Index> outer_, inner_;
  std::vector<Index> levels_;  // By gate.
  std::vector<Edge> edges_;
};

// The edges of one band of levels, on one route or arc.
struct Cell {
  float wave = 0, bytes = 0, frames = 0;  // The first chunks, and all of them.
  float wait = 0, head = INFINITY, tail = INFINITY;
};

class Estimate {
 public:
  Estimate(const Wires& wires, const Workload& work) : wires_(wires), work_(work) {
    Index top = 0;
    Walk(wires, work).each_tree([&](double, std::span<const Edge> edges) {
      for (const Edge& edge : edges) top = std::max(top, edge.level);
    });
    const std::size_t rows = std::max(wires.routes.size(), wires.goodput.size());
    while (top >> shift_ && ((top >> shift_) + 1) * rows > kMostCells) ++shift_;
    bands_ = (top >> shift_) + 1;
    routes_.resize(wires.routes.size() * bands_);
    arcs_.resize(wires.goodput.size() * bands_);
  }

  double seconds() {
    add_loads();
    set_waits();
    const double longest = follow_chunks();
    return std::max({longest, busiest_arc(), busiest_rank()});
  }

 private:
  Cell& cell(const Edge& edge) { return routes_[edge.route * bands_ + (edge.level >> shift_)]; }

  template <class Visit>
  void each_crossing(Visit visit) {
    for (std::size_t route = 0; route < wires_.routes.size(); ++route) {
      for (Index lane : wires_.routes[route].lanes) {
        for (Index arc : wires_.lanes[lane].arcs) {
          for (std::size_t band = 0; band < bands_; ++band) {
            Cell& own = routes_[route * bands_ + band];
            if (own.bytes > 0) visit(own, arcs_[arc * bands_ + band], wires_.goodput[arc]);
          }
        }
      }
    }
  }

  void add_loads() {
    const double limit = parcel_limit(work_.chunk);
    Walk(wires_, work_).each_tree([&](double bytes, std::span<const Edge> edges) {
      const double chunks = std::ceil(bytes / work_.chunk);
      for (const Edge& edge : edges) {
        const double frames = edge.step >= 0 && bytes <= limit ? bytes / limit : chunks;
        Cell& own = cell(edge);
        own.frames += frames;
        own.bytes += bytes + frames * kFrameBytes;
        own.wave += (bytes + frames * kFrameBytes) / chunks;
      }
    });
    each_crossing([](Cell& own, Cell& arc, double) {
      arc.wave += own.wave;
      arc.bytes += own.bytes;
    });
  }

  void set_waits() {
    each_crossing([&](Cell& own, Cell& arc, double goodput) {
      own.wait = std::max<float>(own.wait, arc.wave / (1 << shift_) / goodput);
    });
  }

  // For a lone chunk: the fixed time, and for each byte that of the slowest lane and of the rest.
  struct Cost {
    double fixed = 0, slowest = 0, others = 0, switches = 0;
  };
  Cost cost_of(const Route& route) const {
    Cost cost{route.flight_s};
    for (Index index : route.lanes) {
      const Lane& lane = wires_.lanes[index];
      cost.fixed += lane.write_s();
      cost.slowest = std::max(cost.slowest, 1 / lane.bandwidth);
      cost.others += 1 / lane.bandwidth;
      for (Index arc : lane.arcs) cost.switches += 1 / wires_.goodput[arc];
      cost.switches -= 1 / lane.bandwidth;
    }
    cost.others -= cost.slowest;
    return cost;
  }

  // Sets heads and tails. Returns the time of the slowest tree.
  double follow_chunks() {
    std::vector<Cost> costs;
    for (const Route& route : wires_.routes) costs.push_back(cost_of(route));
    std::vector<double> heads(2 * wires_.rank_count), tails(heads.size()), delays;
    double longest = 0;
    Walk(wires_, work_).each_tree([&](double bytes, std::span<const Edge> edges) {
      const double chunk = std::min(bytes, work_.chunk) + kFrameBytes + kWriteBytes;
      const double packet = std::min(chunk, kPacketBytes);
      double way = 0, slowest = 0;
      delays.clear();
      for (const Edge& edge : edges) heads[edge.from] = heads[edge.to] = tails[edge.to] = 0;
      for (const Edge& edge : edges) {
        const Cost& cost = costs[edge.route];
        Cell& own = cell(edge);
        const double passage = cost.fixed + chunk * cost.others + packet * cost.switches;
        const double delay = passage + std::max<double>(own.wait, chunk * cost.slowest);
        delays.insert(delays.end(), {passage, delay});
        own.head = std::min<float>(own.head, heads[edge.from]);
        way = std::max(way, heads[edge.to] = std::max(heads[edge.to], heads[edge.from] + delay));
        slowest = std::max(slowest, cost.slowest);
        tails[edge.from] = 0;
      }
      for (std::size_t i = edges.size(); i-- > 0;) {
        const Edge& edge = edges[i];
        cell(edge).tail = std::min<float>(cell(edge).tail, tails[edge.to] + delays[2 * i]);
        tails[edge.from] = std::max(tails[edge.from], tails[edge.to] + delays[2 * i + 1]);
      }
      longest = std::max(longest, way + std::max(bytes - work_.chunk, 0.0) * slowest);
    });
    return longest;
  }

  double busiest_arc() {
    each_crossing([](Cell& own, Cell& arc, double) {
      arc.head = std::min(arc.head, own.head);
      arc.tail = std::min(arc.tail, own.tail);
    });
    double latest = 0;
    for (std::size_t arc = 0; arc < wires_.goodput.size(); ++arc) {
      for (bool forwards : {true, false}) {
        double head = INFINITY, tail = INFINITY, bytes = 0;
        for (std::size_t i = 0; i < bands_; ++i) {
          const Cell& own = arcs_[arc * bands_ + (forwards ? i : bands_ - 1 - i)];
          if (own.bytes == 0) continue;
          head = std::min<double>(head, own.head);
          tail = std::min<double>(tail, own.tail);
          bytes += own.bytes;
          latest = std::max(latest, head + bytes / wires_.goodput[arc] + tail);
        }
      }
    }
    return latest;
  }

  double busiest_rank() const {
    std::vector<double> frames(wires_.lanes.size()), busy(wires_.rank_count);
    for (std::size_t route = 0; route < wires_.routes.size(); ++route) {
      double sent = 0;
      for (std::size_t band = 0; band < bands_; ++band)
        sent += routes_[route * bands_ + band].frames;
      for (Index lane : wires_.routes[route].lanes) frames[lane] += sent;
    }
    for (std::size_t i = 0; i < frames.size(); ++i) {
      const Lane& lane = wires_.lanes[i];
      if (frames[i] > 0) busy[lane.sender] += lane.write_s() + frames[i] * kFrameS;
    }
    return std::ranges::max(busy);
  }

  const Wires& wires_;
  const Workload& work_;
  int shift_ = 0;
  std::size_t bands_;
  std::vector<Cell> routes_, arcs_;
};

}  // namespace

double estimate(const Wires& wires, const Workload& work) {
  return Estimate(wires, work).seconds();
}

}  // namespace allsum::simulator
