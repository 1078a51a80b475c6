// The two ends of a reliable multicast stream. Neither touches a socket or reads a clock.
//
// Both hold a fixed window of segments. A segment is resent only if a neighbour lacks it, yet has
// received a datagram that was sent more than the reordering window later, as in TCP's RACK.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/serial.h"
#include "coded/datagram.h"
#include "coded/rate_meter.h"

namespace allsum::coded {

// The same on every node.
struct Sizes {
  std::size_t datagram_bytes;
  std::size_t buffer_bytes;  // What a socket holds while its process is not running.
  std::uint32_t window;      // Segments.
};

// A ring of whole datagrams, indexed by segment number.
class Window {
 public:
  explicit Window(const Sizes& sizes)
      : stride_(sizes.datagram_bytes),
        lengths_(sizes.window),
        memory_(new std::byte[stride_ * sizes.window]) {}

  std::uint32_t size() const { return lengths_.size(); }
  std::span<std::byte> room(std::uint32_t segment) const {
    return {memory_.get() + segment % size() * stride_, stride_};
  }
  std::uint32_t& length(std::uint32_t segment) { return lengths_[segment % size()]; }
  std::uint32_t length(std::uint32_t segment) const { return lengths_[segment % size()]; }
  void clear() { lengths_.assign(size(), 0); }

 private:
  std::size_t stride_;
  std::vector<std::uint32_t> lengths_;  // Zero for a segment that is absent.
  std::unique_ptr<std::byte[]> memory_;
};

// One neighbour's stream, as this node receives it.
class StreamReceiver {
 public:
  explicit StreamReceiver(const Sizes& sizes) : window_(sizes), meter_(sizes.datagram_bytes) {}

  void begin_call(Nanos now);
  // Returns false for a datagram that brings nothing new, such as a duplicate or a replay.
  bool take(const Header& header, Bytes datagram, Nanos arrival);

  // The stream's next bytes, as many as are contiguous.
  Bytes front() const;
  void pop(std::size_t bytes);

  // When the next report is due. The neighbour expects one for every `interval` bytes.
  Nanos report_due(std::size_t interval) const;
  // Returns the bytes written, or zero if `room` is too small.
  std::size_t write_report(std::uint32_t sender, std::span<std::byte> room, Nanos now) const;
  void reported();

  // When the stream last advanced, or the neighbour last showed that it has sent nothing more.
  Nanos last_progress() const { return last_progress_; }

 private:
  bool store(std::uint32_t segment, Bytes datagram);

  Window window_;
  RateMeter meter_;
  std::uint32_t consumed_ = 0, received_ = 0, end_ = 0;  // None at or above `end_` has arrived.
  std::size_t offset_ = 0;                               // Into segment `consumed_`.
  Header latest_{};
  Nanos latest_arrival_ = 0, last_progress_ = 0, reordering_ = 0;
  std::size_t unreported_bytes_ = 0;
  std::uint32_t reported_consumed_ = 0;
  std::optional<Nanos> report_deadline_;
};

// This node's stream, and what each neighbour has of it.
class StreamSender {
 public:
  StreamSender(const Sizes& sizes, std::size_t listeners, std::size_t interval);

  void begin_call(std::uint32_t total);
  // Where to write the next segment. It is empty while the window is full.
  std::span<std::byte> room() const;
  void push(std::size_t bytes);

  // The segment to send next: a lost one before a new one.
  std::optional<std::uint32_t> next() const;
  bool has_repair() const { return !lost_.empty(); }
  std::span<std::byte> datagram(std::uint32_t segment) const;
  void sent(std::uint32_t segment, Nanos stamp);
  std::uint32_t segments_sent() const { return sent_; }

  void take(std::size_t listener, const Report& report, Bytes bitmap, Nanos now);

  // Whether a neighbour lacks something, or has yet to make room.
  bool awaits_report() const { return received_ < pushed_ || room().empty(); }
  bool delivered() const { return received_ == pushed_; }
  // Whether more may be in flight, now that `total` bytes have been sent.
  bool may_send(std::uint32_t total) const;
  double bytes_per_s() const { return rate_; }
  bool shallow() const { return shallow_; }
  Nanos rtt() const { return rtt_; }

 private:
  struct Listener {
    Report report{};
    Nanos min_rtt = 0, rtt = 0;
  };

  void summarise();

  Sizes sizes_;
  std::size_t report_interval_;
  Window window_;
  std::vector<Nanos> stamps_;  // Of each segment's last sending.
  std::vector<Listener> listeners_;
  std::set<std::uint32_t> lost_;
  std::uint32_t pushed_ = 0, sent_ = 0;
  // Each is the worst value among the neighbours:
  std::uint32_t consumed_ = 0, received_ = 0, echo_total_ = 0;
  double rate_ = RateMeter::kFirstRate;
  Nanos rtt_ = 0, min_rtt_ = 0;
  bool shallow_ = false;
  double reported_bytes_ = 0;  // All that was ever reported. It limits the slow start.
};

}  // namespace allsum::coded
