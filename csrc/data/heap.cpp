#include "data/heap.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <system_error>

namespace allsum {
namespace {

std::atomic<Heap*> newest = nullptr;  // Publishes the heap. Arrays outlive everything: never freed.

const std::size_t kPageBytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));

std::size_t whole_pages(std::size_t bytes) {
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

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

Heap::Heap() : file_(std::make_shared<Fd>(create_shared_memory(0))) {}

Heap* Heap::existing() {
  Heap* heap = newest.load(std::memory_order_acquire);
  return heap && heap->generation_ == fork_generation() ? heap : nullptr;
}

Heap& Heap::own() {
  Heap* seen = newest.load(std::memory_order_acquire);
  if (seen && seen->generation_ == fork_generation()) return *seen;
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
  std::unique_lock lock(mutex_);
  const Block block = blocks_.extract(data).mapped();
  lock.unlock();
  release_shared_pages(*file_, block.start, whole_pages(block.bytes));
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

void Heap::take_back(std::byte* data, std::size_t bytes) noexcept {
  std::lock_guard lock(mutex_);
  std::prev(blocks_.upper_bound(data))->second.shared = false;
  if (::mmap(data, whole_pages(bytes), PROT_READ | PROT_WRITE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) {
    std::terminate();  // To go on would be to risk a wrong result.
  }
}

}  // namespace allsum
