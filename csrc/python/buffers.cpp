#include "python/buffers.h"

#include <nanobind/stl/vector.h>

namespace nb = nanobind;

namespace allsum {
namespace {

using Sizes = std::span<const std::ptrdiff_t>;

void cut(std::byte* data, std::size_t item_bytes, Sizes shape, Sizes strides, std::size_t count,
         bool writable, std::vector<View>& parts) {
  if (shape.size() != strides.size() || shape.size() > View::kMaxAxes) {
    throw BadCall("an array has more than 64 axes, or not one stride for each");
  }
  View whole(data, item_bytes, shape, strides);
  if (writable && whole.overlaps_itself()) {
    throw BadCall("elements of the output share memory with each other");
  }
  if (count == 1) return parts.push_back(std::move(whole));
  if (shape.empty() || std::size_t(shape[0]) != count) {
    throw BadCall("an array's first axis must have one entry for each of the " +
                  std::to_string(count) + " ranks");
  }
  for (std::ptrdiff_t i = 0; i < shape[0]; ++i) {
    parts.emplace_back(data + i * strides[0], item_bytes, shape.subspan(1), strides.subspan(1));
  }
}

void cut_memory(nb::handle tuple, std::size_t count, bool writable, std::vector<View>& parts) {
  auto* data = reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(tuple[1]));
  const auto bytes = nb::cast<std::size_t>(tuple[2]);
  if (nb::len(tuple) > 3) {
    using List = std::vector<std::ptrdiff_t>;
    return cut(data, bytes, nb::cast<List>(tuple[3]), nb::cast<List>(tuple[4]), count, writable,
               parts);
  }
  if (bytes % count != 0) {
    throw BadCall(std::to_string(bytes) + " bytes cannot be cut into " + std::to_string(count) +
                  " equal parts");
  }
  for (std::size_t i = 0; i < count; ++i)
    parts.emplace_back(data + i * (bytes / count), bytes / count);
}

}  // namespace

PinnedCall::~PinnedCall() {
  PyBuffer_Release(&first_);
  for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
}

// Releasing a buffer that was never filled does nothing.
Py_buffer& PinnedCall::borrow(nb::handle source) {
  Py_buffer& buffer = first_.obj ? buffers_.emplace_front() : first_;
  if (PyObject_GetBuffer(source.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  return buffer;
}

void PinnedCall::pin(nb::handle source, std::size_t count, bool writable,
                     std::vector<View>& parts) {
  if (count == 0) return;
  if (PyList_Check(source.ptr())) {
    if (nb::len(source) != count) {
      throw BadCall("expected one array for each of the " + std::to_string(count) +
                    " ranks, but got " + std::to_string(nb::len(source)));
    }
    for (nb::handle item : source) pin(item, 1, writable, parts);
  } else if (PyTuple_Check(source.ptr())) {
    owners_.push_back(nb::borrow(source));
    cut_memory(source, count, writable, parts);
  } else {
    const Py_buffer& buffer = borrow(source);
    if (writable && buffer.readonly) {
      throw BadCall(std::string(name_of(call->collective())) +
                    ": the array that would receive the result is read-only. Pass a writable "
                    "array, such as its copy()");
    }
    const auto axes = static_cast<std::size_t>(buffer.ndim);
    cut(static_cast<std::byte*>(buffer.buf), buffer.itemsize, {buffer.shape, axes},
        {buffer.strides, axes}, count, writable, parts);
  }
}

}  // namespace allsum
