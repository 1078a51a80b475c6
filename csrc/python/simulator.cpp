// allsum._core.simulator. Its interface is described in src/allsum/_core/simulator.pyi.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <utility>

#include "collectives/chunks.h"
#include "python/gil.h"
#include "python/submodule.h"
#include "simulator/dataflow.h"

namespace nb = nanobind;

namespace allsum::simulator {
namespace {

template <class T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RunTable = nb::ndarray<const Index, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<const T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

void insist(bool condition) {
  if (!condition) throw std::invalid_argument("a plan names a rank, route or tree that it lacks");
}

bool within(Index index, std::size_t stop) { return index >= 0 && std::cmp_less(index, stop); }

std::vector<Run> runs_of(const Wires& wires, const RunTable& table, std::size_t trees) {
  std::vector<Run> runs;
  for (std::size_t i = 0; i < table.shape(0); ++i) {
    const Run run{table(i, 0), table(i, 1), table(i, 2), table(i, 3)};
    insist(within(run.route, wires.routes.size()) && within(run.stop, trees + 1) &&
           within(run.first, run.stop));
    runs.push_back(run);
  }
  return runs;
}

double time_forest(const Wires& wires, Array<double> bytes, Array<Index> roots, RunTable reduce,
                   RunTable broadcast, std::array<std::uint64_t, 4> cut, std::size_t call_bytes,
                   double most_crossings) {
  const ChunkRule rule{cut[0], cut[1], cut[2], cut[3]};
  insist(roots.size() == bytes.size() && rule.most >= 1);
  for (Index root : span_of(roots)) insist(within(root, wires.rank_count));
  const Workload work{span_of(bytes),
                      span_of(roots),
                      runs_of(wires, reduce, roots.size()),
                      runs_of(wires, broadcast, roots.size()),
                      double(rule.chunk_for(call_bytes)),
                      rule.lead_for(call_bytes)};
  if (work.reduce.empty() && work.broadcast.empty()) return 0;
  WithoutGil released;
  return crossings(wires, work) <= most_crossings ? replay(wires, work) : estimate(wires, work);
}

double time_messages(const Wires& wires, Index gates,
                     const std::vector<std::tuple<Index, Index, Index>>& messages, double bytes) {
  insist(bytes >= 1);
  Dataflow flow;
  for (Index gate = 0; gate < gates; ++gate) flow.add_gate(0, bytes);
  for (auto [from, to, route] : messages) {
    insist(within(from, gates) && within(to, gates) &&
           (route == Dataflow::kAtOnce || within(route, wires.routes.size())));
    flow.connect(from, to, route);
  }
  return flow.run(wires, bytes, kLaps, false);
}

void bind(nb::module_& module) {
  nb::class_<Wires>(module, "Topology")
      .def("__init__",
           [](Wires* self, Index rank_count, Array<double> capacity, Array<double> latency,
              Array<Index> relay, Array<Index> sources, Array<Index> targets, Array<Index> offsets,
              Array<Index> arcs) {
             new (self)
                 Wires(rank_count, {span_of(capacity), span_of(latency), span_of(relay)},
                       {span_of(sources), span_of(targets), span_of(offsets), span_of(arcs)});
           })
      .def("time_program", &time_forest)
      .def("time_messages", &time_messages);
}

const Submodule submodule("simulator", bind);

}  // namespace
}  // namespace allsum::simulator
