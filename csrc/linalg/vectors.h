// Arithmetic on whole vectors, and random numbers. Both give the same bits on every processor,
// which keeps ranks in step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace allsum::linalg {

using Vector = std::vector<double>;

inline double dot(std::span<const double> left, std::span<const double> right) {
  constexpr std::size_t kSums = 8;
  double sums[kSums] = {}, sum = 0;
  const std::size_t whole = left.size() / kSums;
  for (std::size_t k = 0; k < whole; ++k) {
    for (std::size_t s = 0; s < kSums; ++s) sums[s] += left[k * kSums + s] * right[k * kSums + s];
  }
  for (std::size_t k = whole * kSums; k < left.size(); ++k) sum += left[k] * right[k];
  for (const double part : sums) sum += part;
  return sum;
}

inline double squares(std::span<const double> vector) { return dot(vector, vector); }

// to = keep * to + factor * from
inline void combine(double keep, std::span<double> to, double factor,
                    std::span<const double> from) {
  for (std::size_t k = 0; k < to.size(); ++k) to[k] = keep * to[k] + factor * from[k];
}

// Steele, Lea and Flood's SplitMix64.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  double fraction() { return double(next() >> 11) * 0x1p-53; }  // In [0, 1).
  std::size_t below(std::size_t limit) { return (__uint128_t(next()) * limit) >> 64; }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t k = items.size(); k > 1; --k) std::swap(items[k - 1], items[below(k)]);
  }

  // Draws an index by weight. `running` holds the cumulative weights, whose total must be positive.
  std::size_t pick(std::span<const double> running) {
    const double mark = (1 - fraction()) * running.back();
    return std::lower_bound(running.begin(), running.end() - 1, mark) - running.begin();
  }

 private:
  std::uint64_t state_;
};

}  // namespace allsum::linalg
