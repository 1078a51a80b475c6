#include "linalg/thread_pool.h"

#include <system_error>

namespace allsum::linalg {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollPeriod = std::chrono::milliseconds(50);
// Waking a thread takes longer than many parts do.
constexpr auto kSpin = std::chrono::microseconds(200);

struct Cancelled {};

template <class Ready>
void spin_until(Ready ready) {
  for (const auto until = Clock::now() + kSpin; !ready() && Clock::now() < until;) {
    std::this_thread::yield();
  }
}

}  // namespace

ThreadPool::ThreadPool(std::function<void()> poll)
    : poll_(std::move(poll)), next_poll_(Clock::now() + kPollPeriod) {}

void ThreadPool::worker_loop() {
  const auto wanted = [this] { return unclaimed_ > 0 || stopping_; };
  for (;;) {
    spin_until(wanted);
    std::unique_lock lock(mutex_);
    posted_.wait(lock, wanted);
    if (stopping_) return;
    const std::size_t part = --unclaimed_;
    ++running_;
    lock.unlock();
    std::exception_ptr thrown;
    try {
      (*task_)(part);
    } catch (...) {
      thrown = std::current_exception();
    }
    lock.lock();
    if (thrown) failure_ = thrown;
    --running_;
    lock.unlock();
    finished_.notify_one();
  }
}

void ThreadPool::start_threads(std::size_t count) {
  try {
    while (threads_.size() < count) threads_.emplace_back([this] { worker_loop(); });
  } catch (const std::system_error&) {
    // The threads that did start do all of the work.
  }
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void ThreadPool::run(std::size_t parts, const Task& task) {
  if (parts == 1) return task(0);
  try {
    start_threads(parts - 1);
    std::unique_lock lock(mutex_);
    task_ = &task;
    unclaimed_ = parts;
    posted_.notify_all();
    while (unclaimed_ > 0) {
      const std::size_t part = --unclaimed_;
      lock.unlock();
      task(part);
      lock.lock();
    }
    const auto done = [this] { return running_ == 0; };
    while (!done()) {
      lock.unlock();
      spin_until(done);
      check_cancelled();
      lock.lock();
      finished_.wait_for(lock, kPollPeriod, done);
    }
    if (failure_) std::rethrow_exception(failure_);
  } catch (...) {
    stop();  // The threads use the caller's stack, so they must end before it unwinds.
    throw;
  }
}

void ThreadPool::check_cancelled() {
  if (std::this_thread::get_id() != owner_) {
    if (stopping_) throw Cancelled{};
  } else if (Clock::now() >= next_poll_) {
    poll_();
    next_poll_ = Clock::now() + kPollPeriod;
  }
}

}  // namespace allsum::linalg
