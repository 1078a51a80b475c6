// Finds the rate that the path from one neighbour bears. It runs at the receiver, on the kernel's
// arrival times, so neither a busy process nor a slow way back is taken for congestion.
//
// Datagrams are judged in samples. If all of a sample waited in a queue, the rate at which it came
// is the path's. Loss counts only above the background: that which remains after slowing down, as
// on a radio. Otherwise the rate grows, and faster the longer nothing has gone wrong.
#pragma once

#include <cstddef>
#include <optional>

#include "coded/datagram.h"

namespace allsum::coded {

class RateMeter {
 public:
  static constexpr double kFirstRate = 12.5e6;

  explicit RateMeter(std::size_t datagram_bytes) : datagram_bytes_(datagram_bytes) {}

  // The next datagram follows a pause, which says nothing about the path.
  void restart() { sample_.reset(); }
  void observe(const Header& header, std::size_t bytes, Nanos arrival);
  double bytes_per_s() const { return rate_; }

 private:
  struct Sample {
    Nanos stamp, arrival;  // Of the datagram before its first.
    std::uint32_t total;
    double bytes = 0;
    Nanos least_delay = kNever;
  };
  struct Queue {
    Nanos since;
    double capacity;
  };

  void judge(const Sample& sample, const Header& last, Nanos arrival);
  bool lost_too_much(double loss, double datagrams, double offered);

  double datagram_bytes_;
  std::optional<Sample> sample_;
  std::optional<Nanos> idle_delay_;  // One way, plus the difference between the two clocks.
  std::optional<Queue> queue_;
  double rate_ = kFirstRate;
  double growth_ = 1;
  double background_loss_ = 0;
  double rate_after_loss_ = 0;  // Until a sample at this rate has been seen.
};

}  // namespace allsum::coded
