// The threads of one solve. They start when first needed, and end with it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace allsum::linalg {

class ThreadPool {
 public:
  using Task = std::function<void(std::size_t part)>;

  // `poll` is called every 50 ms or so on the thread that made the pool, and may throw.
  explicit ThreadPool(std::function<void()> poll);
  ~ThreadPool();

  // Runs parts 0 to `parts` - 1 on as many threads, the caller's among them. A part goes to
  // whichever is free first. No part is running when this returns or throws.
  void run(std::size_t parts, const Task& task);

  // Long work calls this often, on any thread. It throws if the work is to be given up.
  void check_cancelled();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace allsum::linalg
