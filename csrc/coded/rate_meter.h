// Congestion control: estimates the bandwidth from one neighbour. It runs at the receiver, on the
// kernel's arrival times, so neither a busy process nor a slow return path looks like congestion.
//
// Datagrams are evaluated in samples. If a whole sample was queued, its arrival rate is the path's
// bandwidth. Loss may come from a shallow buffer or from noise. To tell which, the meter probes at
// less than the delivered rate: loss that remains is random, and is tolerated from then on. With
// neither queueing nor loss the rate grows, by more with each sample.
#pragma once

#include <cstddef>
#include <optional>

#include "coded/datagram.h"

namespace allsum::coded {

class RateMeter {
 public:
  static constexpr double kFirstRate = 12.5e6;

  explicit RateMeter(std::size_t datagram_bytes) : datagram_bytes_(datagram_bytes) {}

  // The next datagram follows a pause, in which queues have emptied and clocks have drifted.
  void restart();
  void observe(const Header& header, std::size_t bytes, Nanos arrival);
  double bytes_per_s() const { return rate_; }
  // Whether the path drops bursts instead of queueing them.
  bool shallow() const { return shallow_; }

 private:
  struct Sample {
    Nanos stamp, arrival;  // Of the datagram before its first.
    std::uint32_t total;
    double pace;
    double bytes = 0;
    Nanos least_delay = kNever;
  };
  struct Queue {
    Nanos since;
    double capacity;
  };
  // In datagrams of full size.
  struct Losses {
    double sent = 0, lost = 0;

    void add(const Losses& more) { sent += more.sent, lost += more.lost; }
    double share() const { return sent > 0 ? lost / sent : 0; }
  };
  struct Probe {
    double delivered_per_s;
    Losses losses;
  };

  void evaluate(const Sample& sample, const Header& last, Nanos arrival);
  void forget_queue();
  double usual_loss() const;
  bool unusual(const Losses& losses);
  void continue_probe(const Losses& losses);
  void drain(double pace, double offered, double passed, double backlog, Nanos arrival);

  double datagram_bytes_;
  std::optional<Sample> sample_;
  std::optional<Nanos> base_delay_;  // One way, plus the difference between the two clocks.
  std::optional<Queue> queue_;
  std::optional<Probe> probe_;
  Losses random_loss_, recent_loss_;
  double rate_ = kFirstRate, growth_ = 1;
  double best_delivered_per_s_ = 0;  // A decaying maximum.
  bool shallow_ = false;
};

}  // namespace allsum::coded
