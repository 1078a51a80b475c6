// How a call is cut into frames. The executor and the simulator both go by this.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace allsum {

// The first bytes of a stream or a message may be sent without credit.
inline constexpr std::size_t kEagerBytes = 64 << 10;

// plans/chunking.py derives it from a plan.
struct ChunkRule {
  std::uint64_t scale = 1 << 20;
  std::uint64_t most = 256 << 10;

  // The geometric mean of the call's size and `scale`, within limits.
  std::size_t chunk_for(std::size_t bytes) const {
    constexpr double kLeast = 2 << 10;
    const double ideal = std::sqrt(2.0 * double(bytes) * double(scale));
    return std::bit_floor(
        static_cast<std::size_t>(std::min(std::max(ideal, kLeast), double(most))));
  }
};

// One step's short slices on a route share frames, called parcels, of up to this length.
inline std::size_t parcel_limit(std::size_t chunk) { return std::min(chunk, kEagerBytes); }

}  // namespace allsum
