// allsum._core. Its interface is described in src/allsum/_core/.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <system_error>

#include "python/gil.h"
#include "python/handles.h"
#include "python/submodule.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace allsum {
namespace {

// Texts may be truncated in the middle of a character, so they need not be valid UTF-8.
nb::object decode(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

nb::list decode_all(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(decode(text));
  return list;
}

void translate(const std::exception_ptr& pointer, void*) {
  try {
    std::rethrow_exception(pointer);
  } catch (const BadCall& error) {
    PyErr_SetObject(nb::module_::import_("allsum.errors").attr("InputError").ptr(),
                    decode(error.what()).ptr());
  } catch (const std::system_error& error) {
    PyErr_SetString(nb::module_::import_("allsum.errors").attr("Error").ptr(), error.what());
  }
}

nb::object allocate_shared(std::size_t bytes) {
  using Block = std::shared_ptr<std::byte>;
  const Block block = Heap::allocate(bytes);
  if (!block) return nb::none();
  nb::capsule owner(new Block(block),
                    [](void* held) noexcept { delete static_cast<Block*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, std::uint8_t>(block.get(), {bytes}, owner));
}

void bind_fault(nb::module_& module) {
  static constexpr const char* kCauses[] = {"died",    "link lost", "left",      "aborted",
                                            "timeout", "mismatch",  "exhausted", "closed"};
  nb::class_<Fault>(module, "Fault")
      .def_prop_ro("cause", [](const Fault& f) { return kCauses[static_cast<int>(f.cause)]; })
      .def_ro("ranks", &Fault::ranks)
      .def_prop_ro("reason", [](const Fault& f) { return decode(f.reason); })
      .def_prop_ro("during", [](const Fault& f) { return decode(f.during); })
      .def_ro("seconds", &Fault::seconds)
      .def_ro("absent", &Fault::absent)
      .def_prop_ro("sides", [](const Fault& f) { return decode_all(f.sides); })
      .def_prop_ro("labels", [](const Fault& f) { return decode_all(f.labels); });
}

void bind_pending_call(nb::module_& module) {
  nb::class_<PendingCall>(module, "PendingCall")
      .def("done", [](const PendingCall& self) { return self.call().done.load(); })
      .def(
          "wait",
          [](PendingCall& self, std::optional<double> timeout) {
            return self.group().wait(self.pinned(), timeout.value_or(INFINITY));
          },
          "timeout"_a = nb::none())
      .def(
          "await_end",
          [](PendingCall& self, std::optional<double> timeout) {
            return self.group().await_end(self.pinned(), timeout.value_or(INFINITY));
          },
          "timeout"_a = nb::none())
      .def("failed", [](const PendingCall& self) { return self.call().done && self.call().fault; })
      .def("error",
           [](const PendingCall& self) {
             const Call& call = self.call();
             return call.done && call.fault ? self.group().error(*call.fault) : nb::none();
           })
      .def_prop_ro("peer", [](const PendingCall& self) -> std::int64_t {
        return self.call().done ? std::int64_t{self.call().peer} : -1;
      });
}

void bind_group(nb::module_& module) {
  auto getter = [](auto get) {
    return [get](const GroupHandle& self) {
      return self.engine().inspect([&](const Dispatcher&) { return get(self.group()); });
    };
  };
  nb::class_<GroupHandle>(module, "Group")
      .def(
          "__init__",
          [](GroupHandle* self, const EngineHandle& engine, std::uint64_t id,
             std::vector<Rank> members, std::vector<Rank> needed, std::set<LaneId> avoided,
             std::optional<nb::bytes> schedule, nb::object hooks, double timeout) {
            GroupSpec spec{id, std::move(members), std::move(needed), std::move(avoided), {}};
            Rank size =
                engine.get().inspect([](const Dispatcher& core) { return core.context.size; });
            if (schedule) spec.schedule = CheckSchedule::read(view_of(*schedule), size);
            new (self) GroupHandle(engine, std::move(spec), std::move(hooks), timeout);
          },
          "engine"_a, "id"_a, "members"_a, "needed"_a, "avoided"_a, "schedule"_a.none(), "hooks"_a,
          "timeout"_a)
      .def_prop_ro("id", [](const GroupHandle& self) { return self.group().spec().id; })
      .def("run", [](GroupHandle& self, const CallSpec& call) { return self.run(call).peer; })
      .def("start", &GroupHandle::start)
      .def_rw("timeout", &GroupHandle::timeout_s)
      .def(
          "hand_out",
          [](GroupHandle& self, std::uint32_t member, std::uint32_t key, const nb::bytes& program) {
            self.engine().with_lock(
                [&](Dispatcher&) { self.group().hand_out(member, key, view_of(program)); });
          })
      .def("abort", &GroupHandle::abort)
      .def("close", &GroupHandle::close)
      .def("error", &GroupHandle::error)
      .def("completed", getter([](const Group& group) { return group.completed(); }))
      .def("departed", getter([](const Group& group) { return group.departed(); }))
      .def("fault", getter([](const Group& group) {
             return group.fault() ? std::optional(*group.fault()) : std::nullopt;
           }));
}

}  // namespace
}  // namespace allsum

NB_MODULE(_core, module) {
  using namespace allsum;
  nb::set_leak_warnings(false);  // Daemon threads may hold communicators while Python exits.
  nb::register_exception_translator(translate);
  module.def("allocate_shared", &allocate_shared);
  bind_fault(module);
  bind_engine(module);
  bind_group(module);
  bind_call_spec(module);
  bind_pending_call(module);
  bind_communicator(module);
  for (const Submodule* each : Submodule::all()) {
    nb::module_ submodule = module.def_submodule(each->name);
    each->bind(submodule);
  }
}
