// What a driver does while it has no work: it spins, then yields its core, and then sleeps.
#pragma once

#include "transport/shm/machine_memory.h"

namespace allsum {

class Idling {
 public:
  enum class Step { kSpin, kYield, kSleep };

  struct Options {
    Duration spin;           // How long an idle thread keeps its core...
    Duration yield;          // ...and how long it then yields it...
    Duration yields_within;  // ...unless its call is older than this.
  };

  explicit Idling(const Options& options) : options_(options) {}
  void set_machine(std::shared_ptr<MachineMemory> machine) { machine_ = std::move(machine); }

  Step next(Duration idle, Duration in_call) {
    if (idle < options_.spin && !shares_core(idle)) return Step::kSpin;
    const bool yields = idle < options_.spin + options_.yield && in_call <= options_.yields_within;
    const bool contended = in_call > kSlowYield && Clock::now() < contended_until_;
    return yields && !contended ? Step::kYield : Step::kSleep;
  }

  // A yield to other work gives away whole time slices, and a long call would do so for every
  // ringful. So it sleeps instead, once such yields have taken nearly all of a stretch of time.
  // Yields to fellow ranks are also slow at times, but leave this one its share.
  void note_yield(Time start, Time end) {
    if (end - start <= kSlowYield) return;
    if (4 * (start - last_slow_yield_) > end - start) starved_since_ = start;
    last_slow_yield_ = end;
    if (end - starved_since_ > kStarvedFor) contended_until_ = end + kWithoutYields;
  }

 private:
  // A peer on another core usually answers within this time, so quick calls never look.
  static constexpr Duration kLookAfter = std::chrono::microseconds(2);
  static constexpr Duration kSlowYield = std::chrono::milliseconds(1);
  static constexpr Duration kStarvedFor = std::chrono::milliseconds(50);
  static constexpr Duration kWithoutYields = std::chrono::seconds(1);

  // Beside other work, the system may put two ranks on one core. Spinning then stops the peer.
  bool shares_core(Duration idle) {
    if (machine_ && (shared_ || idle >= kLookAfter))
      shared_ = machine_->shares_core(current_core());
    return shared_;
  }

  Options options_;
  std::shared_ptr<MachineMemory> machine_;
  bool shared_ = false;
  Time last_slow_yield_, starved_since_, contended_until_;
};

}  // namespace allsum
