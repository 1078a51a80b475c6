// Turns Python's buffers into views, and keeps them alive. Use it only with the GIL held.
#pragma once

#include <nanobind/nanobind.h>

#include <forward_list>

#include "engine/call.h"

namespace allsum {

inline Bytes view_of(const nanobind::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

// A call, and the Python objects that own its memory.
class PinnedCall {
 public:
  explicit PinnedCall(std::shared_ptr<Call> blank = std::make_shared<Call>())
      : call(std::move(blank)) {}
  PinnedCall(const PinnedCall&) = delete;
  ~PinnedCall();

  // Appends `count` parts to `parts`. `source` is one of:
  //   an array, cut along its first axis if `count` is more than one;
  //   (owner, address, bytes), cut evenly;
  //   (owner, address, item bytes, shape, strides in bytes), cut like an array;
  //   a list of `count` of those.
  void pin(nanobind::handle source, std::size_t count, bool writable, std::vector<View>& parts);

  // The shape of the first array that was pinned. Empty if only addresses were.
  std::span<const std::ptrdiff_t> first_shape() const {
    return {first_.shape, static_cast<std::size_t>(first_.ndim)};
  }

  const std::shared_ptr<Call> call;

 private:
  Py_buffer& borrow(nanobind::handle source);

  Py_buffer first_{};  // Most calls have one array, and so allocate nothing for it.
  std::forward_list<Py_buffer> buffers_;
  std::vector<nanobind::object> owners_;
};

}  // namespace allsum
