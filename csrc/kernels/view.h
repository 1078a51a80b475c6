// A caller's array as a sequence of bytes in index order, whatever its layout in memory.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

namespace allsum {

class View {
 public:
  static constexpr std::size_t kMaxAxes = 64;

  View() = default;
  View(std::byte* data, std::size_t bytes) : data_(data), bytes_(bytes), run_(bytes) {}
  View(std::byte* data, std::size_t item_bytes, std::span<const std::ptrdiff_t> shape,
       std::span<const std::ptrdiff_t> strides);

  std::size_t bytes() const { return bytes_; }

  // The address of byte `offset` if the view is contiguous, else null.
  std::byte* direct(std::size_t offset) const { return axes_.empty() ? data_ + offset : nullptr; }

  // Makes writes bypass the cache.
  void stream() { streamed_ = true; }

  void read(std::size_t offset, std::size_t bytes, std::byte* to) const;
  void write(std::size_t offset, std::size_t bytes, const std::byte* from) const;
  void copy_to(const View& other, std::size_t offset, std::size_t bytes) const;

  // The bytes at `offset`: where they lie, or packed into `scratch` if they are scattered.
  const std::byte* contiguous(std::size_t offset, std::size_t bytes, std::byte* scratch) const;

  // From the lowest address that the view touches to just past the highest.
  std::pair<const std::byte*, const std::byte*> extent() const;

  bool overlaps_itself() const;
  bool operator==(const View& other) const {
    return data_ == other.data_ && bytes_ == other.bytes_ && axes_ == other.axes_;
  }

 private:
  struct Axis {
    std::size_t length;
    std::ptrdiff_t stride;
    bool operator==(const Axis&) const = default;
  };

  template <class Visitor>
  void walk(std::size_t offset, std::size_t bytes, Visitor visit) const;

  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  bool streamed_ = false;
  std::size_t run_ = 0;     // The view is made of contiguous runs of this many bytes.
  std::vector<Axis> axes_;  // How runs repeat, the fastest axis first.
};

}  // namespace allsum
