// The pipes between the ranks of one machine.
//
// Bytes go through shared memory. A Unix socket beside each pipe wakes a sleeping peer, carries
// descriptors, and ends when the peer dies.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>

#include "kernels/adaptive_copy.h"
#include "transport/connection.h"

namespace allsum {

// Orders a store before a later load. A sleeper sets its flag and then looks for work; a waker
// publishes work and then looks at the flag. With this between, one of them sees the other.
inline void store_load_fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

// One flag for each rank of a machine, and one ring for each ordered pair.
class MachineMemory {
 public:
  struct Ring {
    alignas(128) std::atomic<std::uint64_t> written;  // Publishes the bytes before it.
    alignas(128) std::atomic<std::uint64_t> taken;    // Publishes that they may be overwritten.
    alignas(128) std::atomic<std::uint32_t> full;     // The writer wants to hear of free space.
  };

  static std::size_t bytes_for(std::size_t ranks);
  MachineMemory(const Fd& memory, std::size_t ranks);

  std::size_t ring_bytes() const { return ring_bytes_; }
  std::atomic<std::uint32_t>& asleep(std::size_t rank) const;
  Ring& ring(std::size_t from, std::size_t to) const;
  std::byte* ring_data(std::size_t from, std::size_t to) const;

 private:
  Mapping mapping_;
  std::size_t ranks_, ring_bytes_;
};

class ShmConnection : public Connection {
 public:
  // `self` and `peer` count the ranks of this machine.
  ShmConnection(Fd socket, const MachineMemory& memory, std::size_t self, std::size_t peer);

  bool reads_are_free() const override { return true; }
  Moved read(std::span<const iovec> parts) override;
  Moved write(std::span<const iovec> parts) override;
  bool readable() const { return ended_ || in_.written.load(std::memory_order_relaxed) != taken_; }

  void wake_peer() { send_word(fd(), 0, -1); }

  // Hands the peer a descriptor under a name other than zero, as soon as the socket has room.
  void share(std::uint64_t name, std::shared_ptr<Fd> memory);
  void retry_shares();

  // Empties the socket. A descriptor is invalid if this process had no room for it.
  void serve_socket(const std::function<void(std::uint64_t, Fd)>& on_shared);

 private:
  void wake_if_asleep();

  MachineMemory::Ring &in_, &out_;
  std::byte *in_data_, *out_data_;
  std::size_t capacity_;
  std::atomic<std::uint32_t>& peer_asleep_;
  std::uint64_t taken_ = 0, written_ = 0, peer_taken_ = 0;
  AdaptiveCopy copier_;
  bool ended_ = false;
  std::deque<std::pair<std::uint64_t, std::shared_ptr<Fd>>> shares_;
};

}  // namespace allsum
