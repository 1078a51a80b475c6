// Memory for users' arrays that the other ranks of this machine can map.
//
// A process has one heap: a sparse file with no name, so that one descriptor serves all its arrays.
// Each block has pages of its own. Places in the file are never used twice, so a peer may keep its
// mapping of a block for as long as it likes. All of it is thread-safe.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/os.h"

namespace allsum {

// Some pages of a heap's file, mapped. Unlike a `Mapping`, a forked child inherits them.
class Pages {
 public:
  Pages(const Fd& file, std::uint64_t start, std::size_t bytes);  // Throws std::system_error.
  Pages(const Pages&) = delete;
  ~Pages();

  std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  std::size_t bytes_;
};

class Heap {
 public:
  // Where some bytes lie: in which pages of the file, and how far into them.
  struct Place {
    std::uint64_t start, block_bytes, offset;
  };

  // A call with smaller parts is quicker if they are copied.
  static constexpr std::size_t kLeastBytes = 4 << 10;

  // Null if it is too small to be of use, or this system cannot share such memory. Throws
  // std::bad_alloc.
  static std::shared_ptr<std::byte> allocate(std::size_t bytes);
  static Heap* existing();  // Null until this process, not its parent, has allocated.

  // With `to_write`, the bytes must have their pages to themselves, so `make_private` can work.
  std::optional<Place> find(const std::byte* data, std::size_t bytes, bool to_write) const;

  // Replaces the pages of bytes that `find` allowed to be written by new, private ones. Whatever a
  // peer still writes to the old pages is lost.
  void make_private(std::byte* data, std::size_t bytes) noexcept;

  const std::shared_ptr<Fd>& file() const { return file_; }

 private:
  struct Block {
    std::uint64_t start;
    std::size_t bytes;
    bool shared = true;  // None of it has been made private.
  };

  // A forked child, which maps the blocks before `end`. `pipe` ends when it and its children do.
  struct Child {
    Fd pipe;
    std::uint64_t end;
  };

  Heap();
  static void watch_forks();
  static Heap& own();
  std::shared_ptr<std::byte> add(std::size_t bytes);
  void remove(std::byte* data);
  void release_unused();  // Under the mutex.

  const unsigned generation_ = fork_generation();
  const std::shared_ptr<Fd> file_;
  mutable std::mutex mutex_;
  std::uint64_t end_ = 0;
  std::map<const std::byte*, Block> blocks_;
  std::vector<Block> freed_;  // Their pages are kept for a forked child.
  std::vector<Child> children_;
};

}  // namespace allsum
