#include "python/caller.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace allsum {
namespace {

// Its arguments are described in _core/__init__.pyi.
class Caller {
 public:
  Caller(std::shared_ptr<GroupHandle> group, nb::dict types, nb::dict ops, nb::object refuse_op,
         nb::object whole_number, nb::object future)
      : group_(std::move(group)),
        types_(std::move(types)),
        ops_(std::move(ops)),
        refuse_op_(std::move(refuse_op)),
        whole_number_(std::move(whole_number)),
        future_(std::move(future)) {}

  nb::object call(int collective, nb::handle dtype, nb::handle op, nb::handle root,
                  nb::handle input, nb::handle output, nb::handle result, nb::handle wait,
                  nb::handle tag, int flags) {
    nb::object type = nb::borrow(PyDict_GetItem(types_.ptr(), dtype.ptr()));
    if (!type) type = types_.attr("__missing__")(dtype);
    const auto entry = nb::borrow<nb::tuple>(type);
    const GroupHandle::Request request{collective,
                                       nb::cast<int>(entry[0]),
                                       code_of(op),
                                       number("a rank", root),
                                       input,
                                       output,
                                       number("the tag", tag),
                                       flags,
                                       nb::cast<std::string_view>(entry[1]),
                                       0.0};
    if (!nb::bool_(wait)) return future_(CallHandle{group_->start(request), group_}, result);
    group_->run(request);
    return nb::borrow(result);
  }

 private:
  int code_of(nb::handle op) const {
    if (nb::handle code = PyDict_GetItem(ops_.ptr(), op.ptr())) return nb::cast<int>(code);
    nb::object error = refuse_op_(op);
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }

  std::int64_t number(const char* name, nb::handle value) const {
    std::int64_t found = 0;
    if (nb::try_cast(value, found, false)) return found;
    return nb::cast<std::int64_t>(whole_number_(name, value));
  }

  std::shared_ptr<GroupHandle> group_;
  nb::dict types_, ops_;
  nb::object refuse_op_, whole_number_, future_;
};

}  // namespace

void bind_caller(nb::module_& module) {
  nb::class_<Caller>(module, "Caller")
      .def(nb::init<std::shared_ptr<GroupHandle>, nb::dict, nb::dict, nb::object, nb::object,
                    nb::object>())
      .def("call", &Caller::call, "collective"_a, "dtype"_a, "op"_a.none(), "root"_a.none(),
           "input"_a.none(), "output"_a.none(), "result"_a.none(), "wait"_a.none(),
           "tag"_a.none() = 0, "flags"_a = 0);
}

}  // namespace allsum
