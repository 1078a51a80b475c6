#include "python/communicator.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace allsum {
namespace {

using enum Collective;

[[noreturn]] void raise(nb::handle error) {
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// `rules` and `future` are described in _core/__init__.pyi.
class NativeCommunicator {
 public:
  NativeCommunicator(nb::object rules, nb::object future) : rules_(rules), future_(future) {}

  void aim(std::shared_ptr<GroupHandle> group) { group_ = std::move(group); }

  nb::object call(int collective, nb::handle dtype, nb::handle op, nb::handle root,
                  nb::handle input, nb::handle output, nb::handle result, nb::handle wait,
                  nb::handle tag, int flags) {
    const Type type = type_of(dtype);
    return make({collective, type.code, code_of(op), number("a rank", root), input, output,
                 number("the tag", tag), flags, type.name, 0.0},
                result, wait);
  }

  // A null `op` or `root` stands for one that the collective does not take.
  nb::object in_place(Collective collective, nb::handle x, nb::handle op, nb::handle root,
                      nb::handle wait) {
    if (!PyObject_TypeCheck(x.ptr(), reinterpret_cast<PyTypeObject*>(ndarray_.ptr()))) {
      raise(rules_.attr("refuse_target")(name_of(collective), x));
    }
    const Type type = type_of(nb::getattr(x, dtype_));
    return make({int(collective), type.code, op ? code_of(op) : 0,
                 root ? number("a rank", root) : 0, x, x, 0, 0, type.name, 0.0},
                x, wait);
  }

  nb::object barrier(nb::handle wait) {
    return make({int(kBarrier), 0, 0, 0, nb::none(), nb::none(), 0, 0, {}, 0.0}, nb::none(), wait);
  }

 private:
  struct Type {
    int code = 0;
    std::string_view name;  // The table of types keeps it alive.
  };

  nb::object make(const GroupHandle::Request& request, nb::handle result, nb::handle wait) const {
    const std::shared_ptr<GroupHandle> group = group_;  // Another thread may aim elsewhere.
    if (!wait.is(Py_True) && !nb::bool_(wait)) {
      return future_(CallHandle{group->start(request), group}, result);
    }
    group->run(request);
    return nb::borrow(result);
  }

  Type type_of(nb::handle dtype) {
    if (dtype.is(last_dtype_)) return last_type_;
    const nb::object entry = types_[dtype];
    const Type type{nb::cast<int>(entry[0]), nb::cast<std::string_view>(entry[1])};
    last_type_ = type;
    last_dtype_ = nb::borrow(dtype);
    return type;
  }

  int code_of(nb::handle op) {
    if (op.is(last_op_)) return last_code_;
    const nb::handle found =
        PyUnicode_Check(op.ptr()) ? PyDict_GetItem(ops_.ptr(), op.ptr()) : nullptr;
    if (!found) raise(rules_.attr("refuse_op")(op));
    const int code = last_code_ = nb::cast<int>(found);
    last_op_ = nb::borrow(op);
    return code;
  }

  std::int64_t number(const char* name, nb::handle value) const {
    std::int64_t found = 0;
    if (nb::try_cast(value, found, false)) return found;
    return nb::cast<std::int64_t>(rules_.attr("whole_number")(name, value));
  }

  std::shared_ptr<GroupHandle> group_;
  nb::object rules_, future_;
  nb::object types_ = rules_.attr("TYPES"), ops_ = rules_.attr("OPS");
  nb::object ndarray_ = nb::module_::import_("numpy").attr("ndarray");
  nb::object dtype_ = nb::steal(PyUnicode_InternFromString("dtype"));
  nb::object last_dtype_, last_op_;
  Type last_type_;
  int last_code_ = 0;
};

}  // namespace

void bind_communicator(nb::module_& module) {
  using Any = nb::handle;
  const auto x = "x"_a.none();
  const auto op = "op"_a.none() = "sum", root = "root"_a.none() = 0, wait = "wait"_a.none() = true;
  nb::class_<NativeCommunicator>(module, "NativeCommunicator")
      .def(nb::init<nb::object, nb::object>())
      .def("_aim", &NativeCommunicator::aim)
      .def("_call", &NativeCommunicator::call, "collective"_a, "dtype"_a, "op"_a.none(),
           "root"_a.none(), "input"_a.none(), "output"_a.none(), "result"_a.none(), "wait"_a.none(),
           "tag"_a.none() = 0, "flags"_a = 0)
      .def(
          "all_reduce",
          [](NativeCommunicator& self, Any x, Any op, Any wait) {
            return self.in_place(kAllReduce, x, op, {}, wait);
          },
          x, op, nb::kw_only(), wait,
          "Replace `x` by the reduction of every rank's `x`, and return it.")
      .def(
          "broadcast",
          [](NativeCommunicator& self, Any x, Any root, Any wait) {
            return self.in_place(kBroadcast, x, {}, root, wait);
          },
          x, root, nb::kw_only(), wait,
          "Replace `x` by the root's, and return it. The root's may be read-only.")
      .def(
          "reduce",
          [](NativeCommunicator& self, Any x, Any root, Any op, Any wait) {
            return self.in_place(kReduce, x, op, root, wait);
          },
          x, root, op, nb::kw_only(), wait,
          "Replace the root's `x` by the reduction of every rank's. Return `x`.")
      .def("barrier", &NativeCommunicator::barrier, nb::kw_only(), wait,
           "Return when every rank has called it.");
}

}  // namespace allsum
