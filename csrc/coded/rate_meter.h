// Finds the rate that the path from one neighbour bears. It runs at the receiver, on the kernel's
// arrival times, so neither a busy process nor a slow way back is taken for congestion.
//
// Datagrams are judged in samples. If all of a sample waited in a queue, the rate at which it came
// is the path's. Loss may be a short queue's overflow, or a radio's noise. To tell which, the meter
// holds a trial below the rate that got through: what is lost even then is background, and is put
// up with from then on. Otherwise the rate grows, and faster the longer nothing has gone wrong.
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
  // Whether the path has shown that it drops bursts, and not that it queues them.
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
  struct Trial {
    double delivered_per_s;
    Losses losses;
  };

  void judge(const Sample& sample, const Header& last, Nanos arrival);
  void forget_queue();
  double usual_loss() const;
  bool unusual(const Losses& losses);
  void continue_trial(const Losses& losses);
  void drain(double pace, double offered, double passed, double backlog, Nanos arrival);

  double datagram_bytes_;
  std::optional<Sample> sample_;
  std::optional<Nanos> idle_delay_;  // One way, plus the difference between the two clocks.
  std::optional<Queue> queue_;
  std::optional<Trial> trial_;
  Losses background_, suspect_;
  double rate_ = kFirstRate, growth_ = 1;
  double best_delivered_per_s_ = 0;  // Of late.
  bool shallow_ = false;
};

}  // namespace allsum::coded
