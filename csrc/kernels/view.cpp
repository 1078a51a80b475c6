#include "kernels/view.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "kernels/reduce.h"

namespace allsum {
namespace {

// Runs of one element are the common case, and a call to memcpy for each would dominate.
inline void copy_run(std::byte* to, const std::byte* from, std::size_t bytes) {
  // clang-format off
  switch (bytes) {
    case 1: std::memcpy(to, from, 1); break;
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    case 8: std::memcpy(to, from, 8); break;
    default: std::memcpy(to, from, bytes);
  }
  // clang-format on
}

}  // namespace

View::View(std::byte* data, std::size_t item_bytes, std::span<const std::ptrdiff_t> shape,
           std::span<const std::ptrdiff_t> strides)
    : data_(data), bytes_(item_bytes), run_(item_bytes) {
  for (auto length : shape) bytes_ *= length;
  if (bytes_ == 0) return;
  for (std::size_t i = shape.size(); i-- > 0;) {
    const auto length = static_cast<std::size_t>(shape[i]);
    if (length == 1) continue;
    if (axes_.empty() && strides[i] == static_cast<std::ptrdiff_t>(run_)) {
      run_ *= length;
    } else if (!axes_.empty() &&
               strides[i] == axes_.back().stride * std::ptrdiff_t(axes_.back().length)) {
      axes_.back().length *= length;
    } else {
      axes_.push_back({length, strides[i]});
    }
  }
}

// Calls `visit(address, bytes done so far, bytes)` for each run, or part of one, in the range.
template <class Visitor>
void View::walk(std::size_t offset, std::size_t bytes, Visitor visit) const {
  std::array<std::size_t, kMaxAxes> index;
  std::ptrdiff_t at = 0;
  std::size_t skip = offset % run_, runs = offset / run_;
  for (std::size_t i = 0; i < axes_.size(); ++i) {
    index[i] = runs % axes_[i].length;
    runs /= axes_[i].length;
    at += std::ptrdiff_t(index[i]) * axes_[i].stride;
  }
  for (std::size_t done = 0; done < bytes; skip = 0) {
    std::size_t step = std::min(run_ - skip, bytes - done);
    visit(data_ + at + skip, done, step);
    done += step;
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      at += axes_[i].stride;
      if (++index[i] < axes_[i].length) break;
      at -= std::ptrdiff_t(index[i]) * axes_[i].stride;
      index[i] = 0;
    }
  }
}

void View::read(std::size_t offset, std::size_t bytes, std::byte* to) const {
  if (bytes == 0) return;
  if (axes_.empty()) return copy_bytes(to, data_ + offset, bytes);
  walk(offset, bytes,
       [to](std::byte* run, std::size_t done, std::size_t n) { copy_run(to + done, run, n); });
}

void View::write(std::size_t offset, std::size_t bytes, const std::byte* from) const {
  if (bytes == 0) return;
  if (axes_.empty()) return (streamed_ ? stream_bytes : copy_bytes)(data_ + offset, from, bytes);
  walk(offset, bytes,
       [from](std::byte* run, std::size_t done, std::size_t n) { copy_run(run, from + done, n); });
}

void View::copy_to(const View& other, std::size_t offset, std::size_t bytes) const {
  if (bytes == 0 || *this == other) return;
  if (axes_.empty()) return other.write(offset, bytes, data_ + offset);
  std::array<std::byte, 4096> tile;
  for (std::size_t end = offset + bytes; offset < end; offset += tile.size()) {
    std::size_t step = std::min(tile.size(), end - offset);
    read(offset, step, tile.data());
    other.write(offset, step, tile.data());
  }
}

const std::byte* View::contiguous(std::size_t offset, std::size_t bytes, std::byte* scratch) const {
  if (axes_.empty()) return data_ + offset;
  read(offset, bytes, scratch);
  return scratch;
}

std::pair<const std::byte*, const std::byte*> View::extent() const {
  const std::byte *low = data_, *high = data_ + (bytes_ ? run_ : 0);
  for (const Axis& axis : axes_) {
    (axis.stride < 0 ? low : high) += std::ptrdiff_t(axis.length - 1) * axis.stride;
  }
  return {low, high};
}

bool View::overlaps_itself() const {
  if (axes_.empty()) return false;
  // Slicing and transposing only ever give nested axes: each steps over all the finer ones.
  auto axes = axes_;
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  std::size_t reach = run_;
  bool nested = true;
  for (const Axis& axis : axes) {
    const auto stride = static_cast<std::size_t>(std::abs(axis.stride));
    nested = nested && stride >= reach;
    reach += stride * (axis.length - 1);
  }
  if (nested || reach < bytes_) return !nested;
  // Hand-made strides may interleave without colliding, and only listing every run can tell.
  std::vector<std::byte*> runs;
  walk(0, bytes_, [&](std::byte* run, std::size_t, std::size_t) { runs.push_back(run); });
  std::ranges::sort(runs);
  auto collide = [&](std::byte* a, std::byte* b) { return a + run_ > b; };
  return std::ranges::adjacent_find(runs, collide) != runs.end();
}

}  // namespace allsum
