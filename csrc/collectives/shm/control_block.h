// What each member of a board shows to the others, in shared memory.
#pragma once

#include "collectives/shm/heap.h"
#include "engine/call.h"

namespace allsum {

// A reduction of up to this many bytes is posted with its signature.
inline constexpr std::size_t kNoticeBytes = 2048;

inline std::size_t divide_up(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

// A member's input, if the others may use it where it lies.
struct Loan {
  enum class Kind : std::uint64_t { kRefused, kNoInput, kOffered };
  Kind kind;
  Heap::Place place;
};

// A signature and a few bytes of input share a cache line with their flag.
struct alignas(128) Descriptor {
  std::atomic<std::uint64_t> call;  // Publishes the rest.
  Signature signature;
  union {
    std::byte input[kNoticeBytes];
    struct {
      std::uint64_t balance, last_round;
      Loan loan;
    } large;
  };
};

struct ControlBlock {
  Descriptor& notice(std::uint64_t call) { return notices[call % 2]; }

  // Nobody gets two calls ahead, since a call needs everyone's notice.
  Descriptor notices[2];
  alignas(128) std::atomic<std::uint64_t> staged;     // Publishes the slots of earlier rounds.
  alignas(128) std::atomic<std::uint64_t> reduced;    // Publishes their sums.
  alignas(128) std::atomic<std::uint64_t> collected;  // Publishes that it has finished with them.
  // Twice a call's number while it uses the others' loans. One more publishes what it wrote there.
  alignas(128) std::atomic<std::uint64_t> visit;
  alignas(128) std::atomic<std::uint32_t> asleep;
  std::atomic<std::uint64_t> withdrawn;  // A call that failed: its loan is its caller's again.
};

enum class Progress { kWaiting, kWorked, kDone, kMismatched };

}  // namespace allsum
