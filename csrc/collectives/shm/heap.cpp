#include "collectives/shm/heap.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <system_error>

namespace allsum {
namespace {

std::atomic<Heap*> newest = nullptr;  // Publishes the heap. Arrays outlive everything: never freed.

}  // namespace

// A page more is mapped and never touched. It keeps neighbouring arrays from lying a multiple of
// 256 MiB apart, where AMD's first-level cache cannot hold a line of each and sums take twice as
// long.
Pages::Pages(const Fd& file, std::uint64_t start, std::size_t bytes) : bytes_(bytes + kPageBytes) {
  void* data = ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                      static_cast<off_t>(start));
  if (data == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "mapping a shared array");
  }
  data_ = static_cast<std::byte*>(data);
}

Pages::~Pages() { ::munmap(data_, bytes_); }

Heap::Heap() : file_(std::make_shared<Fd>(create_shared_memory(0))) {
  static std::once_flag once;
  std::call_once(once, watch_forks);
}

// Only the child keeps the writing end of its pipe. If no pipe can be made, it is taken to run for
// ever.
void Heap::watch_forks() {
  static thread_local Heap* forking;
  static thread_local int writing_end;
  auto before = [] {
    if (!(forking = existing())) return;
    forking->mutex_.lock();
    forking->release_unused();
    int ends[2] = {-1, -1};
    if (!forking->blocks_.empty()) {
      const bool made = ::pipe(ends) == 0;
      for (int end : ends) ::fcntl(end, F_SETFD, FD_CLOEXEC);
      forking->children_.push_back({made ? Fd(ends[0]) : Fd(), forking->end_});
    }
    writing_end = ends[1];
  };
  auto in_parent = [] {
    if (!forking) return;
    if (writing_end >= 0) ::close(writing_end);
    forking->mutex_.unlock();
  };
  // Handlers that are added later run earlier, so `before` may still make an `Fd`.
  ::pthread_atfork(before, in_parent, nullptr);
}

Heap* Heap::existing() {
  Heap* heap = newest.load(std::memory_order_acquire);
  return heap && heap->generation_ == fork_generation() ? heap : nullptr;
}

Heap& Heap::own() {
  Heap* seen = newest.load(std::memory_order_acquire);
  if (Heap* heap = existing()) return *heap;
  std::unique_ptr<Heap> fresh(new Heap);
  return newest.compare_exchange_strong(seen, fresh.get()) ? *fresh.release() : *seen;
}

std::shared_ptr<std::byte> Heap::allocate(std::size_t bytes) {
  if (bytes < kLeastBytes || !can_resize_shared_memory()) return nullptr;
  // The system would grant any size, and kill the process once it used the pages.
  if (bytes / kPageBytes >= std::size_t(::sysconf(_SC_PHYS_PAGES))) throw std::bad_alloc();
  try {
    return own().add(bytes);
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::not_enough_memory) throw std::bad_alloc();
    throw;
  }
}

std::shared_ptr<std::byte> Heap::add(std::size_t bytes) {
  std::unique_lock lock(mutex_);
  release_unused();
  const std::uint64_t end = end_ + whole_pages(bytes);
  if (::ftruncate(file_->get(), static_cast<off_t>(end)) != 0) {
    throw std::system_error(errno, std::generic_category(), "sizing shared memory");
  }
  const std::uint64_t start = std::exchange(end_, end);
  auto pages = std::make_shared<Pages>(*file_, start, end - start);
  blocks_[pages->data()] = {start, bytes};
  lock.unlock();
  // A forked child only unmaps: the pages are still its parent's.
  return {pages->data(), [this, pages](std::byte* data) {
            if (generation_ == fork_generation()) remove(data);
          }};
}

void Heap::remove(std::byte* data) {
  std::lock_guard lock(mutex_);
  freed_.push_back(blocks_.extract(data).mapped());
  release_unused();
}

void Heap::release_unused() {
  std::erase_if(children_, [](const Child& child) {
    pollfd watched{child.pipe.get(), POLLIN, 0};
    return ::poll(&watched, 1, 0) > 0;
  });
  const std::uint64_t inherited = children_.empty() ? 0 : children_.back().end;
  std::erase_if(freed_, [&](const Block& block) {
    if (block.start < inherited) return false;
    release_shared_pages(*file_, block.start, whole_pages(block.bytes));
    return true;
  });
}

std::optional<Heap::Place> Heap::find(const std::byte* data, std::size_t bytes,
                                      bool to_write) const {
  std::lock_guard lock(mutex_);
  auto after = blocks_.upper_bound(data);
  if (after == blocks_.begin()) return {};
  const auto& [base, block] = *std::prev(after);
  const std::size_t offset = std::uintptr_t(data) - std::uintptr_t(base), end = offset + bytes;
  if (!block.shared || end > block.bytes) return {};
  if (to_write && (offset % kPageBytes || (end % kPageBytes && end != block.bytes))) return {};
  return Place{block.start, whole_pages(block.bytes), offset};
}

void Heap::make_private(std::byte* data, std::size_t bytes) noexcept {
  std::lock_guard lock(mutex_);
  std::prev(blocks_.upper_bound(data))->second.shared = false;
  if (::mmap(data, whole_pages(bytes), PROT_READ | PROT_WRITE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) {
    std::terminate();  // Continuing could give a wrong result.
  }
}

}  // namespace allsum
