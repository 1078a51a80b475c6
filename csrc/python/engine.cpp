#include "python/engine.h"

#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/gil.h"
#include "python/handles.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace allsum {
namespace {

void bind_set_up(nb::class_<EngineHandle>& type) {
  using Spec = std::tuple<Hop, std::uint32_t, std::size_t, std::size_t>;
  static auto lane = [](Spec spec) { return std::make_from_tuple<Lane::Spec>(spec); };
  type.def("__init__",
           [](EngineHandle* self, Rank rank, Rank size, std::size_t credit_bytes, double spin,
              double yield) {
             new (self)
                 EngineHandle({rank, size, credit_bytes, from_seconds(spin), from_seconds(yield)});
           })
      .def("join_machine",
           [](const EngineHandle& self, int memory, std::size_t ranks, std::size_t place) {
             self.get().act([&](Dispatcher& core) {
               core.context.router.join_machine(Fd(memory), ranks, place);
             });
           })
      .def("add_ring",
           [](const EngineHandle& self, Spec spec, int socket, std::size_t place) {
             self.get().act([&](Dispatcher& core) {
               core.context.router.add_ring(lane(spec), Fd(socket), place);
             });
           })
      .def("add_socket",
           [](const EngineHandle& self, Spec spec, int socket) {
             self.get().act(
                 [&](Dispatcher& core) { core.context.router.add_socket(lane(spec), Fd(socket)); });
           })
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

nb::dict tcp_infos(const EngineHandle& self) {
  auto infos =
      self.get().look([](const Dispatcher& core) { return core.context.router.tcp_infos(); });
  nb::dict by_lane;
  for (const auto& [lane, info] : infos)
    by_lane[nb::make_tuple(lane.first, lane.second)] = nb::bytes(info.data(), info.size());
  return by_lane;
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
  module.def("create_machine_memory", [](std::size_t ranks) {
    return create_shared_memory(MachineMemory::bytes_for(ranks)).release();
  });
  nb::class_<EngineHandle> type(module, "Engine");
  bind_set_up(type);
  type.def_prop_ro("inherited", &EngineHandle::inherited)
      .def("news", &news)
      .def("tcp_infos", &tcp_infos)
      .def("await_news",
           [](const EngineHandle& self, std::uint64_t seen, double timeout) {
             await(self, timeout,
                   [&](const Dispatcher& core) { return core.detector.version() != seen; });
           })
      .def("await_finished",
           [](const EngineHandle& self, std::uint64_t seen, double timeout) {
             std::uint64_t finished = seen;
             await(self, timeout, [&](const Dispatcher& core) {
               return (finished = core.context.finished) != seen;
             });
             return finished;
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
