// What travels between ranks. A frame is a header, the rest of its route, and a payload.
#pragma once

#include <cstdint>
#include <vector>

#include "base/pool.h"
#include "base/serial.h"
#include "kernels/view.h"

namespace allsum {

using Rank = std::uint32_t;  // A rank of the whole job. Groups number their "members" afresh.

// A hop names the next rank, and which class of paths to it (a cable, this switch or that).
using Hop = std::uint32_t;
using Route = std::vector<Hop>;
inline Rank rank_of(Hop hop) { return hop >> 8; }

// Code tests for ranges of kinds: keep each in its section, and kProposal last.
enum class Kind : std::uint8_t {
  // About one call. Only kData needs credit.
  kData,           // Bytes [offset, offset + length) of `stream`.
  kCredit,         // The sender of `stream` may go up to `offset`.
  kCreditRequest,  // The sender of a short `stream` has no eager allowance left.
  kCheck,          // A step of the consistency check, with any inline payload. `offset` is
                   // Call::length_checksum.
  kEnvelope,       // Announces a message of type `stream` with tag `offset`.
  kMismatch,       // The sender's call in words, once ranks are known to differ.
  // About one group.
  kProgram,  // A piece, at `offset`, of the `call` bytes of program `stream`.
  // The sender closed the group after `call` calls and `offset` messages to us. For group zero:
  // it has closed all its groups, and sent us `call` of these frames.
  kLeft,
  // Between two ranks.
  kOpenTunnel,  // Lane `stream` goes on in tunnel `group`. The payload has the route back.
  kTunnel,      // Its bytes from position `offset`. The sender has read up to position `call`.
  kNote,        // For the link monitor. See links/link_watch.h.
  // Asks whether the group's messages up to number `offset` have arrived. `call` is a serial.
  kReceiptRequest,
  kReceipt,  // They have. `call` is the request's.
  kRefund,   // Returns `offset` bytes of eager allowance.
  // Between two ends of a lane.
  kRelayed,  // `offset` bytes that had `stream` hops to go have left the relay.
  kPing,     // Asks for a kAck of at least `offset`, to confirm delivery.
  kAck,      // The sender has the stream up to position `offset`.
  // The sender is closing in order: the end of the stream that follows is no fault. `offset` is 1
  // if its other lanes to us have delivered everything.
  kBye,
  // Announced to the whole job, on every lane.
  kDead,  // The payload is the fault of a rank that has ended. `offset` is 1 if that is proved.
  // A lane, named as in kLaneLost, has ended. Rank `group` answers if it is alive, unless it has
  // already answered more than `priority` times.
  kSuspect,
  kAlive,      // That answer, if lanes can resume. `call` counts the source's answers.
  kLanesDown,  // The payload lists the source's lanes whose paths do not work; `call` is a serial.
  kLaneLost,   // Lane `call` between ranks `stream` and `offset` is lost.
  kFailed,     // A group has failed, for the reason in the payload.
  kClosing,    // The source needs no more relaying.
  kQuery,      // Asks everyone for a status. Here and below, `call` is the source's serial number.
  kStatus,     // A piece, at `offset`, of the `group` bytes of the source's status.
  kProposal,   // The source's view during the recovery named by `group`.
};

enum Flags : std::uint8_t {
  kEager = 1,    // Sent without credit, on the eager allowance.
  kMessage = 2,  // `call` numbers the messages between two ranks, not the group's collectives.
  kCoded = 4,    // The payload is a compressed chunk, which states its own plain length.
};

struct Header {
  Kind kind = Kind::kData;
  std::uint8_t flags = 0;
  std::uint16_t hops = 0;    // How many hops follow the header.
  std::uint32_t length = 0;  // Of the payload.
  Rank source = 0;
  std::uint32_t stream = 0;
  std::uint64_t group = 0;
  std::uint64_t call = 0;
  std::uint64_t offset = 0;
  std::uint32_t signature_hash = 0;
  std::uint32_t priority = 0;  // Data with the lowest value is furthest behind, and goes first.
};
static_assert(sizeof(Header) == 48);

inline constexpr std::size_t kMaxPayload = 1 << 20;
inline constexpr std::size_t kMaxHops = 4096;

// Whoever lends memory to frames, or waits for them to leave. It must call Router::forget before
// that memory or it goes away; if all its kData has been written, Router::release is enough.
// These two may queue frames, and must do nothing else to the router.
class Client {
 public:
  Client() = default;
  Client(const Client&) = delete;

  const Client* owner = this;  // Router::forget(owner) forgets all its clients, in one pass.

  virtual void frame_picked(std::uint32_t /*token*/) {}
  virtual void frame_written(std::uint32_t /*token*/, const Header&) {}

 protected:
  ~Client() = default;
};

struct Lane;

struct Frame {
  Header header;
  Route route{};
  const std::byte* payload = nullptr;  // In `block`, or lent by `client`.
  Block block{};
  Client* client = nullptr;
  std::uint32_t token = 0;
  Lane* came_by = nullptr;  // For relayed data: the lane whose relay window it occupies.

  std::size_t wire_bytes() const {
    return sizeof header + route.size() * sizeof(Hop) + header.length;
  }
  Bytes bytes() const { return {payload, header.length}; }
  void hold(Block owned) {
    block = std::move(owned);
    payload = block.get();
  }
  // Takes the payload from a caller's array: where it lies, or packed if it is scattered.
  void lend(Pool& pool, const View& view, std::size_t offset, std::size_t bytes) {
    if (!view.direct(0)) block = pool.take(bytes);
    payload = view.contiguous(offset, bytes, block.get());
    header.length = static_cast<std::uint32_t>(bytes);
  }
};

inline Frame make_frame(Pool& pool, Header header, Bytes payload = {}) {
  header.length = static_cast<std::uint32_t>(payload.size());
  Frame frame{header};
  if (!payload.empty()) frame.hold(pool.copy(payload));
  return frame;
}

}  // namespace allsum
