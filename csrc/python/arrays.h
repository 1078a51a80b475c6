// NumPy's one-dimensional arrays, as spans.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <span>

namespace allsum::arrays {

template <class T>
using Array = nanobind::ndarray<T, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;
using Ints = Array<const std::int32_t>;
using Floats = Array<const double>;

template <class T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

}  // namespace allsum::arrays
