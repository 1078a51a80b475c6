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
    : io_threads_(options.io_threads),
      idling_(options.idling),
      core_(options.rank, options.size, options.credit_bytes) {
  core_.context.cores = options.cores;
  outer_.add(core_.context.router.poller().fd(), nullptr);
}

Engine::~Engine() { close(); }

void Engine::set_machine(std::shared_ptr<MachineMemory> machine) {
  idling_.set_machine(std::move(machine));
}

void Engine::start() {
  const Lock lock = acquire();
  thread_ = start_thread([this] { run_background(); });
  if (io_threads_ < 2) return;
  workers_.emplace(core_, lock_, io_threads_, [this](bool left) { after_worker_round(left); });
  workers_->start();
}

std::vector<Duration> Engine::busy_times() {
  const Lock lock = acquire();
  std::vector<Duration> times{driver_busy_};
  for (const IoThread& thread : core_.context.io_threads.threads) times.push_back(thread.busy);
  return times;
}

void Engine::wake_driver() {
  if (stopping_) return;
  if (!driving_) unpark();
  if (sleepers_) core_.context.router.interrupt();
}

void Engine::after_worker_round(bool left_work) {
  if (left_work || (driving_ && (driving_->done || driving_->warning))) wake_driver();
  if (closing_) core_.context.changed.notify_all();
}

void Engine::note_size(const Group& group, const Call& call) {
  timed_ = false;
  if (!group.spans_hosts()) return;
  IoThreads& threads = core_.context.io_threads;
  threads.call_starts(call.bytes());
  timed_ = threads.engaged();
  if (!timed_ && lends() && !stopping_) workers_->lending().take_back();
}

bool Engine::advance(bool poll) {
  if (!timed_) return core_.advance(poll);
  const Time start = Clock::now();
  const bool worked = core_.advance(poll);
  if (worked) driver_busy_ += Clock::now() - start;
  return worked;
}

void Engine::submit(Group& group, std::shared_ptr<Call> call) {
  Lock lock = acquire();
  note_size(group, *call);
  const bool quiet = !driving_ && !core_.busy() && !group.spans_hosts();
  group.submit(std::move(call));
  core_.enlist(group);
  // On one machine, the last rank to make a short call can finish it without waking its thread.
  if (quiet) core_.advance(false);
  if (!quiet || core_.busy() || core_.context.router.has_unwritten()) wake_driver();
}

std::optional<Fault> Engine::wait(Group& group, const std::shared_ptr<Call>& call, bool fresh,
                                  Duration limit) {
  Lock lock = acquire();
  if (fresh) {
    note_size(group, *call);
    group.submit(call);
  }
  core_.enlist(group);
  group.start_timeout(*call);
  if (driving_) {
    wake_driver();
    const Time until = Clock::now() + limit;
    while (driving_ && !call->done && !call->warning && Clock::now() < until) sleep(lock, until);
    limit = until - Clock::now();
  }
  if (!driving_ && !stopping_) {
    driving_ = call.get();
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
bool Engine::spin_or_yield(Lock& lock, Duration idle, Duration in_call) {
  // The workers need the lock and the core. Lanes may also be lent during a call on one machine.
  if (lends() && (timed_ || !driving_)) return false;
  const Idling::Step step = idling_.next(idle, in_call);
  if (step == Idling::Step::kSpin) {
    cpu_pause();
    lock_.let_others_in(lock);
  } else if (step == Idling::Step::kYield) {
    lock.unlock();
    const Time start = Clock::now();
    std::this_thread::yield();
    const Time end = Clock::now();
    lock = acquire();
    idling_.note_yield(start, end);
  }
  return step != Idling::Step::kSleep;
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
  if (!advance(false)) {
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
  driving_ = nullptr;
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
  bool worked = advance(false);
  if (!call.done) {
    if (needs_descriptors) park();
    const Time start = Clock::now(), until = start + limit;
    for (Time now = start, active = start; !call.done && !call.warning && now < until;) {
      if (worked) {
        active = now;
        lock_.let_others_in(lock);
      } else if (!spin_or_yield(lock, now - active, now - start)) {
        park();
        sleep_on(lock, core_.context.router.poller(), std::min(until, next_tick_) - now);
      }
      if (stopping_) break;
      worked = advance(parked_);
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
    const bool worked = advance(true);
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
      lock_.let_others_in(lock);
    } else if (!core_.busy() || !spin_or_yield(lock, now - active, kTick)) {
      sleep_on(lock, outer_, kTick);
    }
  }
}

void Engine::close() {
  Lock lock = acquire();
  if (std::exchange(closing_, true)) return;
  Router& router = core_.context.router;
  core_.announce_closing();
  wake_driver();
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
  if (workers_) workers_->stop(lock);
  core_.shut_down();
  idling_.set_machine(nullptr);
  for (IoThread& thread : core_.context.io_threads.threads) thread.close();
  outer_.close();
}

}  // namespace allsum
