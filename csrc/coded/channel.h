// One node's sockets on a broadcast medium. It moves a call's streams between them and a Coder, on
// the caller's thread, paced and authenticated. What it learns of the path outlives the call.
#pragma once

#include <vector>

#include "base/os.h"
#include "coded/coder.h"
#include "coded/siphash.h"
#include "coded/streams.h"

namespace allsum::coded {

class Channel {
 public:
  enum class State {
    kWorking,
    kDecoded,  // This node has its result, but a neighbour may still need a repair.
    kDone,
    kGaveUp,  // This node or another did. The news spreads from neighbour to neighbour.
  };
  struct Neighbour {
    std::uint32_t node;
    Fd socket;
  };
  // Of the current call. Bytes include this protocol's headers, but not UDP's and IP's.
  struct Counts {
    std::uint64_t stream_bytes, sent_bytes, repaired, ignored;
  };

  Channel(const Key& key, std::uint32_t node, Fd socket, std::vector<Neighbour> neighbours,
          const Sizes& sizes);

  // The coder must last until the next `begin_call`, or until `work` is no longer called.
  void begin_call(Coder& coder);
  // Returns when the state changes, or after `limit`. Gives up on a neighbour after `patience`.
  State work(Duration limit, Duration patience);
  void give_up() { gave_up_ = true; }
  const Counts& counts() const { return counts_; }

 private:
  struct Peer {
    std::uint32_t node;
    Key key;
    Fd socket;
    Incoming stream;
  };

  State state() const;
  bool stalled(Nanos now, Nanos patience);
  void receive(Peer& peer);
  bool accept(Peer& peer, Bytes datagram, Nanos arrival);
  void read_reports(const Peer& peer, Bytes reports, Nanos arrival);
  void code();
  Nanos send_segments(Nanos now);
  Nanos send_status_if_due(Nanos now);
  void send_status(std::uint16_t flags);
  bool send(std::span<std::byte> datagram, std::uint16_t flags, std::uint32_t segment);
  void wait(Nanos until);

  const Key key_;
  const std::uint32_t node_;
  const std::size_t least_quantum_;  // The fewest bytes heard that call for a report.
  Fd socket_;
  std::vector<Peer> peers_;
  Outgoing outgoing_;
  Poller poller_;
  std::vector<std::byte> buffer_;
  std::vector<Bytes> heard_;

  Coder* coder_ = nullptr;
  std::uint32_t call_ = 0, total_ = 0;
  std::size_t filled_ = 0;  // Of the segment that is being encoded.
  Nanos stamp_ = 0, paced_until_ = 0, last_status_ = 0, last_segment_ = 0, last_work_ = 0;
  Nanos last_ask_ = 0, listening_since_ = 0;
  std::size_t first_reported_ = 0;
  int asks_ = 0;  // Since the last segment was sent.
  bool full_ = false, watching_room_ = false, gave_up_ = false;
  Counts counts_{};
};

}  // namespace allsum::coded
