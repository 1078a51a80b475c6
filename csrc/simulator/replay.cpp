// Turns a program's edges into a dataflow, with short slices coalesced as the executor does it.
#include <cmath>
#include <map>

#include "collectives/chunks.h"
#include "simulator/dataflow.h"

namespace allsum::simulator {
namespace {

class Phase {
 public:
  Phase(Dataflow& flow, const Topology& topology, const Workload& work, std::span<const Run> runs)
      : flow_(flow),
        topology_(topology),
        runs_(runs),
        sweep_(runs, work.bytes.size()),
        limit_(coalesce_limit(work.chunk)),
        tasks_(topology.rank_count, -1) {}

  // The two phases of a tree meet in the task of its root.
  void add_tree(double bytes, Index root, Index root_task) {
    const auto live = sweep_.next();
    if (bytes == 0) return;
    tasks_[root] = root_task;
    auto task_of = [&](Index rank) {
      if (tasks_[rank] < root_task) tasks_[rank] = flow_.add_task(rank, bytes);
      return tasks_[rank];
    };
    for (Index index : live) {
      const Run& run = runs_[index];
      const Route& route = topology_.routes[run.route];
      const Index from = task_of(route.source), to = task_of(route.target);
      if (run.step < 0 || bytes > limit_) {
        flow_.connect(from, to, run.route);
      } else {
        const CoalescedFrame frame = frame_with_room(run, bytes);
        flow_.connect(from, frame.packed, Dataflow::kNoRoute);
        flow_.connect(frame.unpacked, to, Dataflow::kNoRoute);
      }
    }
  }

 private:
  struct CoalescedFrame {
    Index packed = -1, unpacked = -1;
  };

  CoalescedFrame frame_with_room(const Run& run, double bytes) {
    CoalescedFrame& frame = open_[{run.route, run.step}];
    if (frame.packed < 0 || flow_.tasks[frame.packed].bytes + bytes > limit_) {
      const Route& route = topology_.routes[run.route];
      frame = {flow_.add_task(route.source, 0), flow_.add_task(route.target, bytes)};
      flow_.connect(frame.packed, frame.unpacked, run.route);
    }
    flow_.tasks[frame.packed].bytes += bytes;
    return frame;
  }

  Dataflow& flow_;
  const Topology& topology_;
  std::span<const Run> runs_;
  Sweep sweep_;
  double limit_;
  std::vector<Index> tasks_;  // By rank. Those before the root's task are of earlier trees.
  std::map<std::pair<Index, Index>, CoalescedFrame> open_;  // By route and step.
};

}  // namespace

double replay(const Topology& topology, const Workload& work) {
  Dataflow flow;
  Phase reduce(flow, topology, work, work.reduce), broadcast(flow, topology, work, work.broadcast);
  for (std::size_t tree = 0; tree < work.bytes.size(); ++tree) {
    const Index root_task = flow.add_task(work.roots[tree], work.bytes[tree]);
    reduce.add_tree(work.bytes[tree], work.roots[tree], root_task);
    broadcast.add_tree(work.bytes[tree], work.roots[tree], root_task);
  }
  return flow.run(topology, work.chunk, work.lead, true);
}

double crossings(const Topology& topology, const Workload& work) {
  std::vector<double> chunks_before{0}, bytes_before{0};
  for (double bytes : work.bytes) {
    chunks_before.push_back(chunks_before.back() + std::ceil(bytes / work.chunk));
    bytes_before.push_back(bytes_before.back() + bytes);
  }
  std::vector<double> chunks(topology.routes.size()), bytes(chunks.size());
  for (const auto* runs : {&work.reduce, &work.broadcast}) {
    for (const Run& run : *runs) {
      chunks[run.route] += chunks_before[run.stop] - chunks_before[run.first];
      bytes[run.route] += bytes_before[run.stop] - bytes_before[run.first];
    }
  }
  double total = 0;
  for (std::size_t route = 0; route < chunks.size(); ++route) {
    for (Index index : topology.routes[route].lanes) {
      const Lane& lane = topology.lanes[index];
      const double bursts = std::max(chunks[route], bytes[route] / lane.burst_bytes(work.chunk));
      total += bursts * std::max<double>(lane.arcs.size(), 1);
    }
  }
  return total;
}

}  // namespace allsum::simulator
