// One collective or message: its arguments, its progress and its outcome.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>

#include "base/os.h"
#include "codec/rounding.h"
#include "collectives/matching.h"
#include "faults/fault.h"
#include "kernels/reduce.h"
#include "kernels/view.h"

namespace allsum {

enum class Collective : std::uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier,
  kSend,
  kRecv,
};
inline constexpr int kCollectives = static_cast<int>(Collective::kRecv) + 1;
const char* name_of(Collective collective);

inline constexpr std::uint32_t kAnyMember = UINT32_MAX;

// A signature as members exchange it. It is short, so that a small payload shares its cache line.
struct Digest {
  std::uint64_t kind, bytes, shape;

  // Returns whether `other` agrees. A flat digest takes on the other's shape, so that two
  // different shapes are still told apart when they only ever meet through a flat array.
  bool merge(const Digest& other) {
    if (shape == 0) shape = other.shape;
    return kind == other.kind && bytes == other.bytes && (other.shape == 0 || shape == other.shape);
  }
};

// What must be the same on all members.
struct Signature {
  enum Flags : std::uint8_t {
    kUneven = 1,    // The parts may differ in length.
    kInternal = 2,  // allsum's own call, which does not count among the user's.
  };

  Collective collective = Collective::kBarrier;
  DType dtype = DType::kBytes;
  Op op = Op::kSum;
  std::uint8_t flags = 0;
  std::uint32_t root = 0;
  std::uint64_t bytes = 0;   // Of one part; with kUneven of all, or zero if members differ in that.
  std::uint64_t detail = 0;  // A hash of the label, an opaque type and the parts' lengths.
  std::uint64_t shape = 0;   // A hash of the shape. Zero for a flat array, which matches any.

  // The fields before `bytes` fill one word, so calls that differ only there always differ in kind.
  Digest digest() const {
    return {std::bit_cast<std::array<std::uint64_t, 4>>(*this)[0] + detail, bytes, shape};
  }
  std::uint32_t hash() const { return mix(digest().kind, bytes); }  // Of all but the shape.
};

// A bad argument. Nothing has been sent. Python raises it as InputError.
struct BadCall : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// How many input and output parts a call has on one member. Each is for, or from, one member.
struct PartCounts {
  std::size_t inputs, outputs;
};
PartCounts part_counts(Collective collective, bool is_root, std::size_t members);

// The fields of a call that own no memory, so that one assignment resets them.
struct CallState {
  // Set by the caller, then checked and completed by `prepare`.
  Signature signature;
  Rounding rounding = Rounding::kNone;
  std::uint32_t peer = 0;  // Of a message. For kAnyMember, the sender is put here.
  std::uint64_t tag = 0;
  Matching matching;
  bool patient = false;  // It does not time out while it only waits for ranks that are computing.
  Duration timeout{};

  Kernel kernel = nullptr;    // Null if the call only moves bytes.
  std::uint32_t divisor = 1;  // For the complete sum.
  // Sums to zero over the members if their parts' lengths agree.
  std::uint64_t length_checksum = 0;

  // Guarded by the engine's lock.
  // Before it warns or fails, a late call asks all ranks what they are waiting for.
  enum class Timer { kWaiting, kAskedToWarn, kWarned, kAskedToFail };
  std::uint64_t number = 0;
  bool matched = false;         // A message whose send has met its receive.
  std::optional<Time> since;    // When its time-out began to run.
  std::size_t timed_index = 0;  // Of a message, in PointToPoint::timed().
  Timer timer = Timer::kWaiting;
  Time asked{};
  std::uint64_t trace_serial = 0;  // Of its record, if the job is traced.
};

struct Call : CallState {
  // Set by the caller.
  std::vector<View> inputs, outputs;
  // None, or one like the input. Wherever this rank rounds a value, it stores there what was lost.
  std::vector<View> errors;
  std::string type_name;              // Of an opaque type.
  std::string label;                  // What the call is for.
  std::vector<std::ptrdiff_t> shape;  // Of one part. Empty if it is flat or is not to be compared.

  // Guarded by the engine's lock.
  std::optional<Fault> warning;
  std::vector<std::byte> snapshot;  // The copy that `protect_inputs` made, until the call ends.
  std::unique_ptr<std::byte[]> overflow;  // A message that was too long for its receive.
  std::shared_ptr<const Fault> fault;
  std::atomic<bool> done = false;  // Publishes `fault`, `peer` and the outputs.

  Collective collective() const { return signature.collective; }
  bool is_message() const { return collective() >= Collective::kSend; }
  bool reduces() const { return sums_whole() || collective() == Collective::kReduceScatter; }
  bool sums_whole() const {
    return collective() == Collective::kAllReduce || collective() == Collective::kReduce;
  }
  std::size_t bytes() const;  // Of its inputs or its outputs, whichever are longer.
  void prepare(std::uint32_t member, std::uint32_t members);  // Throws BadCall.

  void clear();  // Resets a call that succeeded, but keeps the capacity of its vectors.

  // Copies the inputs aside if writing the outputs could change them.
  void protect_inputs(std::uint32_t member);

  std::string describe() const;  // Without its label.
};

// Frames carry the scale of a partial sum (see Reduction) in the top bits of their stream number.
struct ScaledStream {
  std::uint32_t stream : 32 - kScaleBits;
  std::uint32_t scale : kScaleBits;

  static ScaledStream unpack(std::uint32_t word) { return std::bit_cast<ScaledStream>(word); }
  std::uint32_t pack() const { return std::bit_cast<std::uint32_t>(*this); }
};

std::string describe_elements(DType dtype, std::uint64_t bytes, const std::string& type_name);

}  // namespace allsum
