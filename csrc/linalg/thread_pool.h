// The threads of one solve. They start when first needed, and end with it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace allsum::linalg {

class ThreadPool {
 public:
  using Task = std::function<void(std::size_t part)>;

  // `poll` is called every 50 ms or so on the thread that made the pool, and may throw.
  explicit ThreadPool(std::function<void()> poll);
  ~ThreadPool() { stop(); }

  // Runs parts 0 to `parts` - 1 on as many threads, the caller's among them. A part goes to
  // whichever is free first. No part is running when this returns or throws.
  void run(std::size_t parts, const Task& task);

  // Long work calls this often, on any thread. It throws if the work has been cancelled.
  void check_cancelled();

 private:
  void worker_loop();
  void start_threads(std::size_t count);
  void stop();

  const std::function<void()> poll_;
  const std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_poll_;
  std::vector<std::thread> threads_;

  // The mutex guards what follows, and publishes the parts' memory. The atomics are written under
  // it too, and read without it only as hints.
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  const Task* task_ = nullptr;
  std::atomic<std::size_t> unclaimed_ = 0, running_ = 0;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr failure_;
};

}  // namespace allsum::linalg
