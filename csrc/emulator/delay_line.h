// Forwards Ethernet frames between pairs of interfaces, with delay and loss.
//
// A frame's delay counts from the kernel's stamp of its arrival, so the thread need not wake for
// arrivals: it sleeps until a frame is due, and serves all that have gathered. Frames keep their
// offload header, so a batch of segments stays one frame and no checksum is ever computed.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "base/os.h"

namespace allsum::emulator {

// What one direction does to its frames. The chances are drawn for each frame.
struct DelayOptions {
  Duration latency{};
  double loss = 0;
  double duplicate = 0;
  double reorder = 0;
  Duration hold{};  // How much later a reordered frame arrives.
  std::uint64_t seed = 0;
  bool spare_tcp = false;  // TCP's frames are only delayed.
};

class DelayLine {
 public:
  DelayLine();
  ~DelayLine();

  // Before `start` only. The interfaces are indices in this thread's network namespace.
  void join(int near, int far, const DelayOptions& outward, const DelayOptions& back);
  void start();

  // Frames that were lost because the thread or its memory could not keep up.
  std::uint64_t overflowed();

 private:
  class Direction;
  void run();
  void sleep_until(Time wake, bool or_arrival);

  std::vector<Fd> sockets_;
  std::vector<std::unique_ptr<Direction>> directions_;
  Poller poller_;
  Waker waker_;
  Duration shortest_ = Duration::max();
  std::atomic<std::uint64_t> overflowed_ = 0;  // A count; publishes nothing else.
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace allsum::emulator
