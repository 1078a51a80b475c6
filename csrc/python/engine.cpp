#include "python/engine.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/gil.h"
#include "python/handles.h"
#include "transport/shm/machine_memory.h"
#include "transport/tcp/tcp_connection.h"
#include "transport/tls/tls_session.h"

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
          [](EngineHandle* self, Rank rank, Rank size, std::size_t credit_bytes,
             std::size_t io_threads, double cores, double spin_s, double yield_s,
             double yields_within_s) {
            const Idling::Options idling{from_seconds(spin_s), from_seconds(yield_s),
                                         from_seconds(yields_within_s)};
            new (self) EngineHandle({rank, size, credit_bytes, io_threads, cores, idling});
          },
          "rank"_a, "size"_a, nb::kw_only(), "credit_bytes"_a, "io_threads"_a = 1, "cores"_a = 1,
          "spin_s"_a, "yield_s"_a, "yields_within_s"_a = INFINITY)
      .def(
          "add_lane",
          [](const EngineHandle& self, std::string_view transport, int socket, Hop hop,
             std::uint32_t number, std::size_t batch_bytes, std::size_t relay_window,
             bool first_end, const nb::bytes& key, const MachineHandle* machine,
             std::size_t local_peer, TlsSession* tls) {
            auto connection = make_connection(transport, {Fd(socket),
                                                          batch_bytes,
                                                          first_end,
                                                          {key.c_str(), key.size()},
                                                          machine ? machine->memory : nullptr,
                                                          local_peer,
                                                          tls ? tls->shared_from_this() : nullptr});
            if (machine) self.get().set_machine(machine->memory);
            self.get().with_lock([&](Dispatcher& core) {
              core.context.router.add_lane({hop, number, batch_bytes, relay_window},
                                           std::move(connection));
            });
          },
          "transport"_a, "socket"_a, nb::kw_only(), "hop"_a, "number"_a, "batch_bytes"_a,
          "relay_window"_a, "first_end"_a, "key"_a, "machine"_a = nb::none(), "local_peer"_a = 0,
          "tls"_a = nb::none())
      .def("set_routes",
           [](const EngineHandle& self, std::vector<Route> routes, bool relaying) {
             self.get().with_lock(
                 [&](Dispatcher& core) { core.set_routes(std::move(routes), relaying); });
           })
      .def("start", [](const EngineHandle& self) { self.get().start(); });
}

template <class Ready>
bool await(const EngineHandle& handle, double timeout, Ready ready) {
  Engine& engine = handle.get();
  return wait_interruptibly(timeout, [&](Duration limit) { return engine.await(limit, ready); });
}

std::vector<double> busy_seconds(const EngineHandle& self) {
  std::vector<double> seconds;
  for (std::chrono::duration<double> each : self.get().busy_times())
    seconds.push_back(each.count());
  return seconds;
}

struct JobHealth {
  std::uint64_t version;
  std::set<Rank> gone, proved_gone;
  std::vector<Rank> dead{};
  std::set<LaneId> lost{};
  std::map<Rank, std::string> proposals{};
};

JobHealth health(const EngineHandle& self, std::uint64_t recovery) {
  return self.get().inspect([&](const Dispatcher& core) {
    const FailureDetector& detector = core.detector;
    JobHealth health{detector.version(), detector.closing(), detector.proved_gone()};
    health.gone.insert(detector.presumed_dead().begin(), detector.presumed_dead().end());
    for (const Fault& death : detector.deaths()) health.dead.push_back(death.ranks.front());
    for (const auto& [lane, fault] : detector.lost()) health.lost.insert(lane);
    health.proposals = detector.proposals(recovery);
    return health;
  });
}

// Nothing reports an acknowledgement, so this asks `find_lacking`, less and less often.
std::vector<Rank> await_none(const EngineHandle& self, double timeout, auto find_lacking) {
  Engine& engine = self.get();
  std::vector<Rank> lacking;
  Duration pause = std::chrono::microseconds(100);
  wait_interruptibly(timeout, [&](Duration limit) {
    lacking = engine.with_lock(find_lacking);
    if (!lacking.empty()) std::this_thread::sleep_for(pause = std::min(pause + pause / 2, limit));
    return lacking.empty();
  });
  return lacking;
}

std::vector<Rank> await_delivery(const EngineHandle& self, const std::vector<Rank>& peers,
                                 double timeout, bool all_bytes) {
  return await_none(self, timeout,
                    [&](Dispatcher& core) { return core.undelivered(peers, all_bytes); });
}

std::vector<Rank> await_receipts(const EngineHandle& self, const std::vector<Rank>& peers,
                                 double timeout) {
  return await_none(self, timeout, [&](Dispatcher& core) { return core.unconfirmed(peers); });
}

std::optional<Fault> take_loss(const EngineHandle& self, LossRecord::Telling tellings,
                               const std::set<Rank>& ranks, std::optional<std::uint64_t> group) {
  return self.get().with_lock(
      [&](Dispatcher& core) { return core.context.losses.take(tellings, ranks, group); });
}

bool leave(const EngineHandle& self, std::uint64_t world, const std::vector<Rank>& served,
           double timeout) {
  auto losses = [](const FailureDetector& detector) {
    return detector.presumed_dead().size() + detector.lost().size();
  };
  const std::size_t known = self.get().with_lock([&](Dispatcher& core) {
    core.announce_closing();
    return losses(core.detector);
  });
  bool unneeded = false;
  await(self, timeout, [&](const Dispatcher& core) {
    unneeded = std::ranges::all_of(served, [&](Rank rank) { return core.detector.gone(rank); });
    return unneeded || core.is_shut_down() || losses(core.detector) != known ||
           core.detector.failure_of(world);
  });
  if (unneeded) self.get().with_lock([](Dispatcher& core) { core.context.router.say_bye(); });
  return unneeded;
}

void bind_recovery(nb::module_& module, nb::class_<EngineHandle>& type) {
  nb::class_<JobHealth>(module, "JobHealth")
      .def_ro("version", &JobHealth::version)
      .def_ro("gone", &JobHealth::gone)
      .def_ro("proved_gone", &JobHealth::proved_gone)
      .def_ro("dead", &JobHealth::dead)
      .def_ro("lost", &JobHealth::lost)
      .def_ro("proposals", &JobHealth::proposals);
  type.def("health", &health)
      .def("await_health_change",
           [](const EngineHandle& self, std::uint64_t seen, double timeout) {
             await(self, timeout,
                   [&](const Dispatcher& core) { return core.detector.version() != seen; });
           })
      .def("propose", [](const EngineHandle& self, std::uint64_t recovery, std::string_view text) {
        self.get().with_lock(
            [&](Dispatcher& core) { core.detector.propose(recovery, bytes_of(text)); });
      });
}

void bind_closing(nb::module_& module, nb::class_<EngineHandle>& type) {
  // Python's exit handlers cannot set the exit status. This runs after the interpreter has ended.
  module.def("fail_at_exit", [] { Py_AtExit([] { std::exit(1); }); });
  type.def(
          "settle",
          [](const EngineHandle& self, const GroupHandle* group, double timeout) {
            return await(self, timeout, [&](const Dispatcher& core) {
              return group ? group->group().only_receives_pending() : core.only_receives_pending();
            });
          },
          "group"_a.none(), "timeout"_a)
      .def("await_no_subgroups",
           [](const EngineHandle& self, double timeout) {
             return await(self, timeout,
                          [](const Dispatcher& core) { return core.open_groups() <= 1; });
           })
      .def("await_delivery", &await_delivery, "peers"_a, "timeout"_a, nb::kw_only(), "all_bytes"_a)
      .def("await_receipts", &await_receipts)
      .def("errors_told",
           [](const EngineHandle& self) {
             return self.get().inspect(
                 [](const Dispatcher& core) { return core.context.losses.tellings(); });
           })
      .def("take_loss", &take_loss, "errors_told"_a, "ranks"_a, "group"_a = nb::none())
      .def("leave", &leave)
      .def("close", [](const EngineHandle& self) {
        Engine& engine = self.get();
        WithoutGil released;
        engine.close();
      });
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
  bind_recovery(module, type);
  bind_closing(module, type);
  type.def_prop_ro("inherited", &EngineHandle::inherited)
      .def("counters",
           [](const EngineHandle& self) {
             return self.get().inspect(
                 [](const Dispatcher& core) { return core.context.router.counters(); });
           })
      .def("busy_seconds", &busy_seconds)
      .def("subscribe",
           [](const EngineHandle& self, const PendingCall& pending, std::uint64_t token) {
             return self.get().with_lock([&](Dispatcher& core) {
               if (pending.call().done) return false;
               core.context.subscribed.emplace(&pending.call(), token);
               return true;
             });
           })
      .def("take_completions", [](const EngineHandle& self, double timeout) {
        await(self, timeout,
              [](const Dispatcher& core) { return !core.context.completions.empty(); });
        return self.get().with_lock(
            [](Dispatcher& core) { return std::exchange(core.context.completions, {}); });
      });
}

}  // namespace allsum
