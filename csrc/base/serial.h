// The encoding of control payloads: little-endian 64-bit words, and strings that state their
// length.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace allsum {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::span<const std::byte>;

// A peer sent something that no correct peer sends.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* what) {
  if (!condition) throw Malformed(what);
}

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// The finaliser of SplitMix64, folded over a sequence.
inline std::uint64_t mix(std::uint64_t state, std::uint64_t word) {
  std::uint64_t x = state * 0x9e3779b97f4a7c15 + word + 1;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

class Writer {
 public:
  Writer& word(std::uint64_t value) {
    out_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  Writer& text(std::string_view value) {
    word(value.size()).out_.append(value);
    return *this;
  }
  Writer& numbers(std::span<const std::uint32_t> values) {
    word(values.size());
    for (auto value : values) word(value);
    return *this;
  }
  Bytes bytes() const { return bytes_of(out_); }

 private:
  std::string out_;
};

// Checks every length against what is left before using it, and throws Malformed.
class Reader {
 public:
  explicit Reader(Bytes bytes) : rest_(bytes) {}

  std::uint64_t word() {
    std::uint64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::uint32_t below(std::uint64_t limit) {
    std::uint64_t value = word();
    require(value < limit && value <= UINT32_MAX, "a number out of range");
    return static_cast<std::uint32_t>(value);
  }
  // The length of a list whose items take at least a word each.
  std::size_t count() { return below(rest_.size() / sizeof(std::uint64_t)); }
  std::string text() { return text_of(take(word())); }
  std::vector<std::uint32_t> numbers(std::uint64_t limit) {
    std::vector<std::uint32_t> values(count());
    for (auto& value : values) value = below(limit);
    return values;
  }

 private:
  Bytes take(std::uint64_t size) {
    require(size <= rest_.size(), "a payload cut short");
    Bytes taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  Bytes rest_;
};

}  // namespace allsum
