// allsum._core.classical. Its interface is described in src/allsum/_core/classical.pyi.
#include <nanobind/stl/vector.h>

#include "planning/hop_routing.h"
#include "python/arrays.h"
#include "python/submodule.h"

namespace allsum {
namespace {

using namespace arrays;

std::vector<classical::Path> route(std::int32_t vertex_count, Ints tails, Ints heads,
                                   Floats capacity, Ints sources, Ints targets, Floats loads,
                                   bool detours, int passes) {
  return classical::route({vertex_count, span_of(tails), span_of(heads), span_of(capacity)},
                          {span_of(sources), span_of(targets), span_of(loads)}, detours, passes);
}

const Submodule submodule("classical",
                          [](nanobind::module_& module) { module.def("route", &route); });

}  // namespace
}  // namespace allsum
