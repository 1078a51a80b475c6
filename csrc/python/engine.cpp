#include "python/engine.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/gil.h"
#include "python/handles.h"
#include "transport/shm/machine_memory.h"
#include "transport/tcp/tcp_connection.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace allsum {
namespace {

// A shared_ptr from nanobind would need the GIL when the engine's thread drops the last copy.
struct MachineHandle {
  std::shared_ptr<MachineMemory> memory;
};

void bind_transports(nb::module_& module) {
  using Counters = ConnectionCounters;
  nb::class_<Counters>(module, "ConnectionCounters")
      .def_ro("from_kernel", &Counters::from_kernel)
      .def_ro("delivered", &Counters::delivered)
      .def_ro("received", &Counters::received)
      .def_ro("unsent", &Counters::unsent)
      .def_ro("unacknowledged", &Counters::unacknowledged)
      .def_ro("segment_bytes", &Counters::segment_bytes)
      .def_ro("packets_in", &Counters::packets_in)
      .def_ro("packets_early", &Counters::packets_early)
      .def_ro("round_trip_s", &Counters::round_trip_s)
      .def_ro("busy_s", &Counters::busy_s)
      .def_ro("refused_s", &Counters::refused_s);
  module.def("tcp_counters", [](int socket) {
    if (auto counters = read_tcp_counters(socket)) return *counters;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  });
  module.def("create_machine_memory", [](std::size_t ranks) {
    return create_shared_memory(MachineMemory::bytes_for(ranks)).release();
  });
  nb::class_<MachineHandle>(module, "MachineMemory")
      .def(
          "__init__",
          [](MachineHandle* self, int memory, std::size_t ranks, std::size_t local_rank) {
            new (self)
                MachineHandle{std::make_shared<MachineMemory>(Fd(memory), ranks, local_rank)};
          },
          "memory"_a, "ranks"_a, "local_rank"_a);
}

void bind_set_up(nb::class_<EngineHandle>& type) {
  type.def(
          "__init__",
          [](EngineHandle* self, Rank rank, Rank size, std::size_t credit_bytes, double spin_s,
             double yield_s) {
            new (self) EngineHandle(
                {rank, size, credit_bytes, from_seconds(spin_s), from_seconds(yield_s)});
          },
          "rank"_a, "size"_a, nb::kw_only(), "credit_bytes"_a, "spin_s"_a, "yield_s"_a)
      .def(
          "add_lane",
          [](const EngineHandle& self, std::string_view transport, int socket, Hop hop,
             std::uint32_t number, std::size_t batch_bytes, std::size_t relay_window,
             const MachineHandle* machine, std::size_t local_peer) {
            auto connection = make_connection(
                transport,
                {Fd(socket), batch_bytes, machine ? machine->memory : nullptr, local_peer});
            self.get().act([&](Dispatcher& core) {
              core.context.router.add_lane({hop, number, batch_bytes, relay_window},
                                           std::move(connection));
            });
          },
          "transport"_a, "socket"_a, nb::kw_only(), "hop"_a, "number"_a, "batch_bytes"_a,
          "relay_window"_a, "machine"_a = nb::none(), "local_peer"_a = 0)
      .def(
          "set_routes",
          [](const EngineHandle& self, std::vector<Route> routes, bool relaying) {
            self.get().act([&](Dispatcher& core) { core.set_routes(std::move(routes), relaying); });
          })
      .def("start", [](const EngineHandle& self) { self.get().start(); });
}

template <class Ready>
bool await(const EngineHandle& handle, double timeout, Ready ready) {
  Engine& engine = handle.get();
  return wait_interruptibly(timeout, [&](Duration limit) { return engine.await(limit, ready); });
}

nb::tuple news(const EngineHandle& self, std::uint64_t recovery) {
  auto [version, gone, unwitnessed, lost, proposals] = self.get().look([&](const Dispatcher& core) {
    const FailureDetector& detector = core.detector;
    std::set<LaneId> lanes;
    for (const auto& [lane, fault] : detector.lost()) lanes.insert(lane);
    std::set<Rank> ended = detector.closing();
    ended.insert(detector.dead().begin(), detector.dead().end());
    return std::tuple(detector.version(), ended, detector.unwitnessed(), lanes,
                      detector.proposals(recovery));
  });
  nb::dict by_rank;
  for (const auto& [rank, text] : proposals)
    by_rank[nb::int_(rank)] = nb::bytes(text.data(), text.size());
  return nb::make_tuple(version, gone, unwitnessed, lost, by_rank);
}

bool leave(const EngineHandle& self, std::uint64_t world, const std::vector<Rank>& served,
           double timeout) {
  auto losses = [](const FailureDetector& detector) {
    return detector.dead().size() + detector.lost().size();
  };
  const std::size_t known = self.get().act([&](Dispatcher& core) {
    core.announce_closing();
    return losses(core.detector);
  });
  bool unneeded = false;
  await(self, timeout, [&](const Dispatcher& core) {
    unneeded = std::ranges::all_of(served, [&](Rank rank) { return core.detector.gone(rank); });
    return unneeded || losses(core.detector) != known || core.detector.failure_of(world);
  });
  return unneeded;
}

}  // namespace

EngineHandle::EngineHandle(const Engine::Options& options)
    : engine_(new Engine(options), [](Engine* engine) {
        if (!engine->inherited()) delete engine;
      }) {}

Engine& EngineHandle::get() const {
  if (inherited()) {
    throw BadCall("a communicator cannot be used in a forked child. Call allsum.init() there");
  }
  return *engine_;
}

void bind_engine(nb::module_& module) {
  bind_transports(module);
  nb::class_<EngineHandle> type(module, "Engine");
  bind_set_up(type);
  type.def_prop_ro("inherited", &EngineHandle::inherited)
      .def("news", &news)
      .def("counters",
           [](const EngineHandle& self) {
             return self.get().look(
                 [](const Dispatcher& core) { return core.context.router.counters(); });
           })
      .def("await_news",
           [](const EngineHandle& self, std::uint64_t seen, double timeout) {
             await(self, timeout,
                   [&](const Dispatcher& core) { return core.detector.version() != seen; });
           })
      .def("subscribe",
           [](const EngineHandle& self, const PendingCall& pending, std::uint64_t token) {
             return self.get().act([&](Dispatcher& core) {
               if (pending.call().done) return false;
               core.context.subscribed.emplace(&pending.call(), token);
               return true;
             });
           })
      .def("take_completions",
           [](const EngineHandle& self, double timeout) {
             await(self, timeout,
                   [](const Dispatcher& core) { return !core.context.completions.empty(); });
             return self.get().act(
                 [](Dispatcher& core) { return std::exchange(core.context.completions, {}); });
           })
      .def(
          "settle",
          [](const EngineHandle& self, const GroupHandle* group, double timeout) {
            return await(self, timeout, [&](const Dispatcher& core) {
              return group ? group->group().settled() : core.settled();
            });
          },
          "group"_a.none(), "timeout"_a)
      .def("propose",
           [](const EngineHandle& self, std::uint64_t recovery, const nb::bytes& proposal) {
             self.get().act(
                 [&](Dispatcher& core) { core.detector.propose(recovery, view_of(proposal)); });
           })
      .def("leave", &leave)
      .def("close", [](const EngineHandle& self, bool say_bye) {
        Engine& engine = self.get();
        WithoutGil released;
        engine.close(say_bye);
      });
}

}  // namespace allsum
