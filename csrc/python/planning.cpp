// allsum._core.planning. The callers are allsum's own modules, which pass consistent arrays.
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "planning/balancer.h"
#include "planning/cuts.h"
#include "planning/fitter.h"
#include "planning/moats.h"
#include "planning/spreader.h"
#include "planning/strength.h"
#include "python/gil.h"
#include "python/submodule.h"

namespace allsum::planning {
namespace {

namespace nb = nanobind;
using Unlocked = nb::call_guard<WithoutGil>;

template <class T>
using Input = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Floats floats(const Input<double>& array) { return {array.data(), array.data() + array.size()}; }
Ints ints(const Input<std::int64_t>& array) { return {array.data(), array.data() + array.size()}; }

template <class T>
nb::object to_array(std::vector<T> values) {
  auto* kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return nb::ndarray<nb::numpy, T>(kept->data(), {kept->size()}, owner).cast();
}

template <class Compute>
auto unlocked(Compute compute) {
  WithoutGil released;
  return compute();
}

// Trees as the arrays of planning/problems.py's `Batch`.
class Batch {
 public:
  void add(const Problem& problem, int direction, const Tree& tree) {
    const Shape shape(problem.directions[direction], tree);
    directions_.push_back(direction);
    roots_.push_back(tree.root);
    depths_.push_back(tree.depth);
    mean_depths_.push_back(std::reduce(shape.depth.begin(), shape.depth.end(), 0.0) /
                           problem.hosts());
    arcs_.insert(arcs_.end(), tree.arcs.begin(), tree.arcs.end());
    starts_.push_back(std::ssize(arcs_));
  }

  nb::tuple arrays() && {
    return nb::make_tuple(to_array(std::move(directions_)), to_array(std::move(roots_)),
                          to_array(std::move(depths_)), to_array(std::move(mean_depths_)),
                          to_array(std::move(starts_)), to_array(std::move(arcs_)));
  }

 private:
  std::vector<std::int64_t> directions_, roots_, depths_, starts_ = {0};
  Floats mean_depths_;
  Ints arcs_;
};

nb::tuple paths_from(const Graph& graph, Input<double> prices, bool hosts_relay,
                     Input<std::int64_t> sources) {
  const std::size_t size = graph.size;
  Floats cost(sources.size() * size);
  Ints last_arc(cost.size());
  unlocked([&] {
    for (std::size_t index = 0; index < sources.size(); ++index) {
      cheapest_paths(graph, {prices.data(), prices.size()}, hosts_relay, sources(index),
                     std::span(cost).subspan(index * size, size),
                     std::span(last_arc).subspan(index * size, size));
    }
  });
  return nb::make_tuple(to_array(std::move(cost)), to_array(std::move(last_arc)));
}

void bind_graph(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def("__init__",
           [](Graph* self, int hosts, int size, Input<std::int64_t> tails,
              Input<std::int64_t> heads) {
             new (self) Graph(hosts, size, ints(tails), ints(heads));
           })
      .def("cheapest_paths", &paths_from)
      .def("cheapest_trees",
           [](const Graph& graph, Input<double> prices) {
             return to_array(unlocked([&] { return Moats(graph, floats(prices)).cost_by_root(); }));
           })
      .def("least_depths",
           [](const Graph& graph, Input<std::int64_t> roots) {
             return to_array(unlocked([&] { return least_depths(graph, ints(roots)); }));
           })
      .def("starved_side",
           [](const Graph& graph, Input<double> capacity, Input<double> shares, const Ints& sinks) {
             return unlocked(
                 [&] { return starved_side(graph, floats(capacity), floats(shares), sinks); });
           })
      .def("drained_flow",
           [](const Graph& graph, Input<double> capacity, Input<double> supply, int sink) {
             return to_array(unlocked(
                 [&] { return drained_flow(graph, floats(capacity), floats(supply), sink); }));
           })
      .def("weakest_partition", [](const Graph& graph, Input<double> capacity,
                                   Input<std::int64_t> opposite, double rate) {
        return to_array(unlocked(
            [&] { return weakest_partition(graph, floats(capacity), ints(opposite), rate); }));
      });
}

void bind_problem(nb::module_& module) {
  nb::class_<Problem>(module, "Problem")
      .def("__init__",
           [](Problem* self, std::vector<Graph> directions, Input<std::int64_t> row_of_arc,
              Input<std::int64_t> opposite) {
             new (self) Problem(std::move(directions), ints(row_of_arc), ints(opposite));
           })
      .def("propose", [](const Problem& problem, Input<double> prices, Input<std::int64_t> roots,
                         int exact, int limit, std::uint64_t seed) {
        Batch batch;
        double work = 0;
        unlocked([&] {
          Random random(seed);
          for (const auto& [direction, tree] :
               problem.propose(floats(prices), ints(roots), exact, limit, random, work)) {
            batch.add(problem, direction, tree);
          }
        });
        return nb::make_tuple(std::move(batch).arrays(), work);
      });
}

template <class Search>
nb::tuple packing_of(const Search& search) {
  Batch batch;
  Floats weights;
  for (const Slice& slice : search.slices()) {
    for (int direction = 0; direction < std::ssize(slice.trees); ++direction) {
      batch.add(search.problem(), direction, *slice.trees[direction]);
      weights.push_back(slice.weight);
    }
  }
  return nb::make_tuple(std::move(batch).arrays(), to_array(std::move(weights)));
}

void bind_balancer(nb::module_& module) {
  nb::class_<Balancer>(module, "Balancer")
      .def("__init__",
           [](Balancer* self, std::shared_ptr<const Problem> problem, Input<double> capacity,
              Input<std::int64_t> roots, Input<std::int64_t> least_depths, Input<double> shares) {
             new (self) Balancer(std::move(problem), floats(capacity), ints(roots),
                                 ints(least_depths), floats(shares));
           })
      .def("copy", [](const Balancer& balancer) { return balancer; })
      .def("tune", &Balancer::tune)
      .def("plant", &Balancer::plant, Unlocked())
      .def("split", &Balancer::split, Unlocked())
      .def("improve", &Balancer::improve, Unlocked())
      .def("prices", [](const Balancer& balancer) { return to_array(balancer.prices()); })
      .def("packing", &packing_of<Balancer>)
      .def("__len__", [](const Balancer& balancer) { return balancer.slices().size(); })
      .def_prop_ro("rate", &Balancer::rate)
      .def_prop_ro("depth", &Balancer::depth)
      .def_prop_ro("work", &Balancer::work);
}

void bind_fitter(nb::module_& module) {
  nb::class_<Fitter>(module, "Fitter")
      .def("__init__",
           [](Fitter* self, std::shared_ptr<const Problem> problem, Input<double> capacity,
              Input<std::int64_t> roots, double bound) {
             new (self) Fitter(std::move(problem), floats(capacity), ints(roots), bound);
           })
      .def("improve", &Fitter::improve, Unlocked())
      .def("prices", [](const Fitter& fitter) { return to_array(fitter.prices()); })
      .def("packing", &packing_of<Fitter>)
      .def_prop_ro("rate", &Fitter::rate)
      .def_prop_ro("work", &Fitter::work);
}

nb::tuple paths_of(const Spreader& spreader) {
  std::vector<std::int64_t> pairs, starts = {0};
  Ints arcs;
  Floats weights;
  for (int pair = 0; pair < std::ssize(spreader.pairs()); ++pair) {
    for (const Spreader::Path& path : spreader.pairs()[pair].paths) {
      pairs.push_back(pair);
      arcs.insert(arcs.end(), path.arcs.begin(), path.arcs.end());
      starts.push_back(std::ssize(arcs));
      weights.push_back(path.weight);
    }
  }
  return nb::make_tuple(nb::make_tuple(to_array(std::move(pairs)), to_array(std::move(starts)),
                                       to_array(std::move(arcs))),
                        to_array(std::move(weights)));
}

void bind_spreader(nb::module_& module) {
  nb::class_<Spreader>(module, "Spreader")
      .def("__init__",
           [](Spreader* self, const Graph& graph, Input<double> capacity, const Ints& sources,
              const Ints& targets, Input<double> demands) {
             std::vector<Spreader::Pair> pairs;
             for (std::size_t pair = 0; pair < demands.size(); ++pair) {
               pairs.push_back({sources[pair], targets[pair], demands(pair), {}});
             }
             new (self) Spreader(graph, floats(capacity), std::move(pairs));
           })
      .def("sweep", &Spreader::sweep, Unlocked())
      .def("prices", [](const Spreader& spreader) { return to_array(spreader.prices()); })
      .def("packing", &paths_of)
      .def_prop_ro("rate", &Spreader::rate)
      .def_prop_ro("work", &Spreader::work);
}

const Submodule kPlanning("planning", [](nb::module_& module) {
  bind_graph(module);
  bind_problem(module);
  bind_balancer(module);
  bind_fitter(module);
  bind_spreader(module);
});

}  // namespace
}  // namespace allsum::planning
