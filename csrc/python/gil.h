// Waiting with the GIL released.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <algorithm>

#include "base/os.h"

namespace allsum {

// How long a wait may go without letting Python's signal handlers run.
inline constexpr Duration kSlice = std::chrono::milliseconds(50);

inline Duration from_seconds(double seconds) {
  constexpr double kForever = 1e9;
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::clamp(seconds, 0.0, kForever)));
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;

  // While the interpreter exits, taking the GIL ends a daemon thread by unwinding, which would
  // abort the process at the first noexcept frame. Such a thread sleeps here instead.
  ~WithoutGil() noexcept(false) {
    struct Trap {
      bool armed = true;
      ~Trap() {
        while (armed) ::pause();
      }
    } trap;
    PyEval_RestoreThread(state_);
    trap.armed = false;
  }

 private:
  PyThreadState* state_;
};

// Calls `attempt(limit)` without the GIL until it returns true, or `seconds` have passed.
template <class Attempt>
bool wait_interruptibly(double seconds, Attempt attempt) {
  for (const Time until = Clock::now() + from_seconds(seconds);;) {
    {
      WithoutGil released;
      if (attempt(std::min(kSlice, until - Clock::now()))) return true;
    }
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
    if (Clock::now() >= until) return false;
  }
}

}  // namespace allsum
