// allsum._core.emulator: the emulator's delay line.
#include <nanobind/stl/chrono.h>

#include "emulator/delay_line.h"
#include "python/submodule.h"

namespace allsum::emulator {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

void bind(nb::module_& module) {
  nb::class_<DelayOptions>(module, "DelayOptions")
      .def(nb::init<Duration, double, double, double, Duration, std::uint64_t, bool>(), "latency"_a,
           "loss"_a, "duplicate"_a, "reorder"_a, "hold"_a, "seed"_a, "spare_tcp"_a);
  nb::class_<DelayLine>(module, "DelayLine")
      .def(nb::init<>())
      .def("join", &DelayLine::join)
      .def("start", &DelayLine::start)
      .def("overflowed", &DelayLine::overflowed);
}

const Submodule submodule("emulator", bind);

}  // namespace
}  // namespace allsum::emulator
