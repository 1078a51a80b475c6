// Builds the dataflow that csrc/collectives/executor.h would run.
#include <cmath>
#include <map>

#include "collectives/chunks.h"
#include "simulator/dataflow.h"

namespace allsum::simulator {
namespace {

class Phase {
 public:
  Phase(Dataflow& flow, const Wires& wires, const Workload& work, std::span<const Run> runs)
      : flow_(flow),
        wires_(wires),
        runs_(runs),
        sweep_(runs, work.bytes.size()),
        limit_(parcel_limit(work.chunk)),
        gates_(wires.rank_count, -1) {}

  // The two phases of a tree meet in the gate of its root.
  void add_tree(double bytes, Index root, Index root_gate) {
    const auto live = sweep_.next();
    if (bytes == 0) return;
    gates_[root] = root_gate;
    auto gate_of = [&](Index rank) {
      if (gates_[rank] < root_gate) gates_[rank] = flow_.add_gate(rank, bytes);
      return gates_[rank];
    };
    for (Index index : live) {
      const Run& run = runs_[index];
      const Route& route = wires_.routes[run.route];
      const Index from = gate_of(route.source), to = gate_of(route.target);
      if (run.step < 0 || bytes > limit_) {
        flow_.connect(from, to, run.route);
      } else {
        const Parcel parcel = make_room(run, bytes);
        flow_.connect(from, parcel.packed, Dataflow::kAtOnce);
        flow_.connect(parcel.unpacked, to, Dataflow::kAtOnce);
      }
    }
  }

 private:
  struct Parcel {
    Index packed = -1, unpacked = -1;
  };

  Parcel make_room(const Run& run, double bytes) {
    Parcel& parcel = open_[{run.route, run.step}];
    if (parcel.packed < 0 || flow_.gates[parcel.packed].bytes + bytes > limit_) {
      const Route& route = wires_.routes[run.route];
      parcel = {flow_.add_gate(route.source, 0), flow_.add_gate(route.target, bytes)};
      flow_.connect(parcel.packed, parcel.unpacked, run.route);
    }
    flow_.gates[parcel.packed].bytes += bytes;
    return parcel;
  }

  Dataflow& flow_;
  const Wires& wires_;
  std::span<const Run> runs_;
  Sweep sweep_;
  double limit_;
  std::vector<Index> gates_;  // By rank. Those before the root's gate are of earlier trees.
  std::map<std::pair<Index, Index>, Parcel> open_;  // By route and step.
};

}  // namespace

double replay(const Wires& wires, const Workload& work) {
  Dataflow flow;
  Phase reduce(flow, wires, work, work.reduce), broadcast(flow, wires, work, work.broadcast);
  for (std::size_t tree = 0; tree < work.bytes.size(); ++tree) {
    const Index root_gate = flow.add_gate(work.roots[tree], work.bytes[tree]);
    reduce.add_tree(work.bytes[tree], work.roots[tree], root_gate);
    broadcast.add_tree(work.bytes[tree], work.roots[tree], root_gate);
  }
  return flow.run(wires, work.chunk, work.lead, true);
}

double crossings(const Wires& wires, const Workload& work) {
  std::vector<double> chunks_before{0}, bytes_before{0};
  for (double bytes : work.bytes) {
    chunks_before.push_back(chunks_before.back() + std::ceil(bytes / work.chunk));
    bytes_before.push_back(bytes_before.back() + bytes);
  }
  std::vector<double> chunks(wires.routes.size()), bytes(chunks.size());
  for (const auto* runs : {&work.reduce, &work.broadcast}) {
    for (const Run& run : *runs) {
      chunks[run.route] += chunks_before[run.stop] - chunks_before[run.first];
      bytes[run.route] += bytes_before[run.stop] - bytes_before[run.first];
    }
  }
  double total = 0;
  for (std::size_t route = 0; route < chunks.size(); ++route) {
    for (Index index : wires.routes[route].lanes) {
      const Lane& lane = wires.lanes[index];
      const double bursts = std::max(chunks[route], bytes[route] / lane.burst_bytes(work.chunk));
      total += bursts * std::max<double>(lane.arcs.size(), 1);
    }
  }
  return total;
}

}  // namespace allsum::simulator
