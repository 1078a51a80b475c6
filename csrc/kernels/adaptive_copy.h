// Copies bytes into memory that another core is about to read.
//
// If the two cores share a cache, ordinary stores are best. If they do not (other sockets, or other
// core complexes of one chip), each line is fetched from the reader only to be overwritten, and
// going through main memory is three times as fast. A virtual machine hides which is the case, and
// it can change, so both ways are timed as they are used.
#pragma once

#include <algorithm>
#include <cmath>

#include "base/os.h"
#include "kernels/reduce.h"

namespace allsum {

class AdaptiveCopy {
 public:
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (bytes < kTimedBytes) return copy_bytes(to, from, bytes);
    const bool trial = ++copies_ % kTrialEvery == 0;
    const bool streamed = (cost_[false] > kReadersLoss * cost_[true]) != trial;
    const Time start = Clock::now();
    (streamed ? stream_bytes : copy_bytes)(to, from, bytes);
    const double cost = double((Clock::now() - start).count() + 1) / double(bytes);
    // Page faults and interrupts only ever add time, so an estimate falls at once but rises slowly.
    cost_[streamed] = std::min(cost, cost_[streamed] * 1.25);
  }

 private:
  static constexpr std::size_t kTimedBytes = 8 << 10;
  static constexpr unsigned kTrialEvery = 61;
  static constexpr double kReadersLoss = 1.6;  // Streamed bytes cost their reader more, too.

  double cost_[2] = {INFINITY, INFINITY};
  unsigned copies_ = 0;
};

}  // namespace allsum
