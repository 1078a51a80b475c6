#include "engine/engine.h"

#include <array>

namespace allsum {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 50ms;
constexpr Duration kShortStandBy = 2ms;
constexpr Duration kTimeToSayBye = 2s;  // Only a stopped or unreachable peer takes that long.

}  // namespace

Engine::Engine(const Options& options)
    : options_(options), core_(options.rank, options.size, options.credit_bytes) {
  outer_.add(core_.context.router.poller().fd(), nullptr);
}

Engine::~Engine() { close(); }

void Engine::start() {
  try {
    thread_ = std::thread([this] { run_background(); });
  } catch (const std::system_error&) {  // At a limit on memory or on threads, it says EAGAIN.
    throw std::system_error(ENOMEM, std::generic_category(), "starting a thread");
  }
}

// A mutex is not fair, and a driver frees it only for an instant: say that we are waiting.
Engine::Lock Engine::acquire() {
  prepare_for_exceptions();
  Lock lock(mutex_, std::try_to_lock);
  if (lock) return lock;
  contenders_.fetch_add(1, std::memory_order_relaxed);
  lock.lock();
  contenders_.fetch_sub(1, std::memory_order_relaxed);
  return lock;
}

void Engine::let_others_in(Lock& lock) {
  if (contenders_.load(std::memory_order_relaxed) == 0) return;
  lock.unlock();
  while (contenders_.load(std::memory_order_relaxed) > 0) std::this_thread::yield();
  lock.lock();
}

void Engine::wake_worker() {
  if (stopping_) return;
  if (!driving_) unpark();
  if (sleepers_) core_.context.router.interrupt();
}

void Engine::submit(Group& group, std::shared_ptr<Call> call) {
  Lock lock = acquire();
  const bool quiet = !driving_ && !core_.busy() && !group.spans_hosts();
  group.submit(std::move(call));
  core_.enlist(group);
  // On one machine, the last rank to make a short call can finish it without waking its thread.
  if (quiet) core_.advance(false);
  if (!quiet || core_.busy() || core_.context.router.has_unwritten()) wake_worker();
}

std::optional<Fault> Engine::wait(Group& group, const std::shared_ptr<Call>& call, bool fresh,
                                  Duration limit) {
  Lock lock = acquire();
  if (fresh) group.submit(call);
  core_.enlist(group);
  group.start_timeout(*call);
  if (driving_) {
    wake_worker();
    const Time until = Clock::now() + limit;
    while (driving_ && !call->done && !call->warning && Clock::now() < until) sleep(lock, until);
    limit = until - Clock::now();
  }
  if (!driving_ && !stopping_) {
    driving_ = true;
    try {
      drive(lock, *call, group.spans_hosts() || call->is_message(), limit);
    } catch (...) {
      if (!lock) lock = acquire();
      stop_driving();
      throw;
    }
    stop_driving();
  }
  return std::exchange(call->warning, {});
}

// Returns false once the thread has been idle for so long that it should sleep.
bool Engine::spin_or_yield(Lock& lock, Duration idle) {
  if (idle >= options_.spin + options_.yield) return false;
  if (idle < options_.spin) {
    cpu_pause();
    let_others_in(lock);
  } else {
    lock.unlock();
    std::this_thread::yield();
    lock = acquire();
  }
  return true;
}

void Engine::block_on(Lock& lock, Poller& poller, Duration limit) {
  std::array<Poller::Event, 1> ignored;
  ++sleepers_;
  lock.unlock();
  poller.wait(ignored, limit);
  lock = acquire();
  --sleepers_;
}

void Engine::sleep_on(Lock& lock, Poller& poller, Duration limit) {
  core_.context.router.set_asleep(true);
  core_.set_groups_asleep(true);
  store_load_fence();
  if (!core_.advance(false)) {
    block_on(lock, poller, limit);
    // The flags belong to a driver that came while the background thread slept.
    if (driving_ && &poller == &outer_) return;
  }
  core_.context.router.set_asleep(false);
  core_.set_groups_asleep(false);
}

void Engine::park() {
  if (std::exchange(parked_, true)) return;
  outer_.change(core_.context.router.poller().fd(), nullptr, false, false);
  core_.context.router.set_asleep(false);
}

void Engine::unpark() {
  if (!std::exchange(parked_, false)) return;
  Router& router = core_.context.router;
  outer_.change(router.poller().fd(), nullptr, true, false);
  router.set_asleep(true);
  store_load_fence();
  if (router.has_buffered_work()) router.interrupt();
}

void Engine::stop_driving() {
  driving_ = false;
  core_.context.changed.notify_all();
  const bool unfinished = core_.busy() || core_.context.router.has_unwritten();
  if (unfinished || !looks_soon_) unpark();
  if (unfinished) core_.context.router.interrupt();
}

void Engine::tick(Time now) {
  if (now < next_tick_) return;
  next_tick_ = now + kTick;
  core_.tick(now);
}

void Engine::drive(Lock& lock, const Call& call, bool needs_descriptors, Duration limit) {
  // Send first, before polling or reading the clock.
  bool worked = core_.advance(false);
  if (!call.done) {
    if (needs_descriptors) park();
    Time now = Clock::now(), active = now;
    for (const Time until = now + limit; !call.done && !call.warning && now < until;) {
      if (worked) {
        active = now;
        let_others_in(lock);
      } else if (!spin_or_yield(lock, now - active)) {
        park();
        sleep_on(lock, core_.context.router.poller(), std::min(until, next_tick_) - now);
      }
      if (stopping_) break;
      worked = core_.advance(parked_);
      if (call.done) break;
      now = Clock::now();
      tick(now);
    }
  }
  just_used_ |= needs_descriptors && call.done;
}

void Engine::stand_by(Lock& lock, bool looks_soon) {
  park();
  looks_soon_ = looks_soon;
  block_on(lock, outer_, looks_soon ? kShortStandBy : kTick);
  looks_soon_ = false;
}

void Engine::run_background() {
  prepare_background_thread();
  Lock lock = acquire();
  Time active = Clock::now();
  while (!stopping_) {
    const bool in_use = std::exchange(just_used_, false) && !core_.detector.relaying && !closing_;
    if (driving_) {
      stand_by(lock, in_use);
      continue;
    }
    const bool worked = core_.advance(true);
    const Time now = Clock::now();
    tick(now);
    if (in_use && !core_.busy() && !core_.context.router.has_unwritten()) {
      stand_by(lock, true);
      continue;
    }
    unpark();
    if (closing_) core_.context.changed.notify_all();
    if (worked) {
      active = now;
      let_others_in(lock);
    } else if (!core_.busy() || !spin_or_yield(lock, now - active)) {
      sleep_on(lock, outer_, kTick);
    }
  }
}

void Engine::close() {
  Lock lock = acquire();
  if (std::exchange(closing_, true)) return;
  Router& router = core_.context.router;
  core_.announce_closing();
  wake_worker();
  // Closing a socket with bytes unread would reset it, and lose what the peer has yet to get.
  const Time until = Clock::now() + kTimeToSayBye;
  while (thread_.joinable() && (router.leaving() ? router.connected() : !router.drained()) &&
         Clock::now() < until) {
    sleep(lock, until);
  }
  stopping_ = true;
  unpark();
  router.interrupt();
  while (driving_) sleep(lock, Clock::now() + kTick);
  lock.unlock();
  if (thread_.joinable()) thread_.join();
  lock.lock();
  core_.shut_down();
  outer_.close();
}

}  // namespace allsum
