#include "linalg/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace allsum::linalg {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollPeriod = std::chrono::milliseconds(50);
// Waking a thread takes longer than many parts do.
constexpr auto kSpin = std::chrono::microseconds(200);

struct GivenUp {};

template <class Ready>
void spin_until(Ready ready) {
  for (const auto until = Clock::now() + kSpin; !ready() && Clock::now() < until;) {
    std::this_thread::yield();
  }
}

}  // namespace

struct ThreadPool::State {
  std::function<void()> poll;
  const std::thread::id owner = std::this_thread::get_id();
  Clock::time_point next_poll = Clock::now() + kPollPeriod;
  std::vector<std::thread> helpers;

  // The mutex guards what follows, and publishes the parts' memory. The atomics are written under
  // it too, and read without it only as hints.
  std::mutex mutex;
  std::condition_variable posted, finished;
  const Task* task = nullptr;
  std::atomic<std::size_t> unclaimed = 0, running = 0;
  std::atomic<bool> giving_up = false;
  std::exception_ptr failure;

  void help() {
    const auto wanted = [this] { return unclaimed > 0 || giving_up; };
    for (;;) {
      spin_until(wanted);
      std::unique_lock lock(mutex);
      posted.wait(lock, wanted);
      if (giving_up) return;
      const std::size_t part = --unclaimed;
      ++running;
      lock.unlock();
      std::exception_ptr thrown;
      try {
        (*task)(part);
      } catch (...) {
        thrown = std::current_exception();
      }
      lock.lock();
      if (thrown) failure = thrown;
      --running;
      lock.unlock();
      finished.notify_one();
    }
  }

  void hire(std::size_t count) {
    try {
      while (helpers.size() < count) helpers.emplace_back([this] { help(); });
    } catch (const std::system_error&) {
      // Those that there are do the work.
    }
  }

  void dismiss() {
    {
      const std::lock_guard lock(mutex);
      giving_up = true;
    }
    posted.notify_all();
    for (std::thread& helper : helpers) helper.join();
    helpers.clear();
  }
};

ThreadPool::ThreadPool(std::function<void()> poll) : state_(new State) {
  state_->poll = std::move(poll);
}

ThreadPool::~ThreadPool() { state_->dismiss(); }

void ThreadPool::run(std::size_t parts, const Task& task) {
  if (parts == 1) return task(0);
  State& state = *state_;
  // On an exception, helpers must let go of the caller's stack before it unwinds.
  struct Unwinding {
    State* state;
    ~Unwinding() {
      if (state) state->dismiss();
    }
  } unwinding{&state};
  state.hire(parts - 1);
  std::unique_lock lock(state.mutex);
  state.task = &task;
  state.unclaimed = parts;
  state.posted.notify_all();
  while (state.unclaimed > 0) {
    const std::size_t part = --state.unclaimed;
    lock.unlock();
    task(part);
    lock.lock();
  }
  const auto done = [&] { return state.running == 0; };
  while (!done()) {
    lock.unlock();
    spin_until(done);
    check_cancelled();
    lock.lock();
    state.finished.wait_for(lock, kPollPeriod, done);
  }
  if (state.failure) std::rethrow_exception(state.failure);
  unwinding.state = nullptr;
}

void ThreadPool::check_cancelled() {
  State& state = *state_;
  if (std::this_thread::get_id() != state.owner) {
    if (state.giving_up) throw GivenUp{};
  } else if (Clock::now() >= state.next_poll) {
    state.poll();
    state.next_poll = Clock::now() + kPollPeriod;
  }
}

}  // namespace allsum::linalg
