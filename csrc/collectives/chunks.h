// How a call is cut into frames. The executor and the simulator both go by this.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace allsum {

// The first bytes of a stream or a message may be sent without credit.
inline constexpr std::size_t kEagerBytes = 64 << 10;

// Every slice is divided into so many laps, by which the progress of different trees is compared.
inline constexpr std::uint32_t kLaps = 64;
inline std::uint32_t lap_of(double offset, double slice_bytes) {
  return offset < slice_bytes ? static_cast<std::uint32_t>(offset * kLaps / slice_bytes) : kLaps;
}

// plans/chunking.py derives it from a plan.
struct ChunkRule {
  std::uint64_t scale = 1 << 20;
  std::uint64_t most = 256 << 10;
  // What keeps the pipeline full: so many bytes of the call, and so many chunks. Zero for no limit.
  std::uint64_t lead_bytes = 0, lead_chunks = 0;

  // The geometric mean of the call's size and `scale`, within limits.
  std::size_t chunk_for(std::size_t bytes) const {
    constexpr double kLeast = 2 << 10;
    const double ideal = std::sqrt(2.0 * double(bytes) * double(scale));
    return std::bit_floor(
        static_cast<std::size_t>(std::min(std::max(ideal, kLeast), double(most))));
  }

  // By how many laps a rank's inputs may be ahead of the slowest stream that it receives. It is
  // never so few that a latency which the network does not state could cost many round trips.
  std::uint32_t lead_for(std::size_t bytes) const {
    if (lead_chunks == 0) return kLaps;
    const double lead = double(lead_bytes) + double(lead_chunks) * double(chunk_for(bytes));
    return std::max(lap_of(lead, double(bytes)), kLaps / 16);
  }
};

// One step's short slices on a route share frames, called parcels, of up to this length.
inline std::size_t parcel_limit(std::size_t chunk) { return std::min(chunk, kEagerBytes); }

}  // namespace allsum
