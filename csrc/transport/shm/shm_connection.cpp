#include "transport/shm/shm_connection.h"

#include <algorithm>
#include <bit>

#include "kernels/reduce.h"

namespace allsum {
namespace {

constexpr std::size_t kFlagBytes = 128;

// A pipe moves this much at a time, so that the reader starts while the writer goes on.
constexpr std::size_t kBurstBytes = 32 << 10;

std::size_t ring_bytes_for(std::size_t ranks) {
  return std::clamp<std::size_t>(std::bit_floor((4u << 20) / ranks), 16 << 10, 512 << 10);
}

std::size_t control_bytes_for(std::size_t ranks) {
  return ranks * kFlagBytes + ranks * ranks * sizeof(MachineMemory::Ring);
}

// Calls `copy(place in the ring, place in parts, bytes)` for up to `limit` bytes, and publishes
// the new position after each burst.
template <class Copy>
std::size_t transfer(std::span<const iovec> parts, std::size_t limit, std::size_t capacity,
                     std::uint64_t& position, std::atomic<std::uint64_t>& published, Copy copy) {
  const std::uint64_t start = position, end = position + limit;
  for (const iovec& part : parts) {
    for (std::size_t done = 0; done < part.iov_len && position < end;) {
      std::size_t at = position % capacity;
      std::size_t step =
          std::min<std::size_t>({part.iov_len - done, end - position, capacity - at, kBurstBytes});
      copy(at, static_cast<std::byte*>(part.iov_base) + done, step);
      done += step;
      position += step;
      if (step == kBurstBytes) published.store(position, std::memory_order_release);
    }
  }
  published.store(position, std::memory_order_release);
  return position - start;
}

}  // namespace

std::size_t MachineMemory::bytes_for(std::size_t ranks) {
  return control_bytes_for(ranks) + ranks * ranks * ring_bytes_for(ranks);
}

MachineMemory::MachineMemory(const Fd& memory, std::size_t ranks)
    : mapping_(memory, bytes_for(ranks)), ranks_(ranks), ring_bytes_(ring_bytes_for(ranks)) {}

std::atomic<std::uint32_t>& MachineMemory::asleep(std::size_t rank) const {
  return *reinterpret_cast<std::atomic<std::uint32_t>*>(mapping_.data() + rank * kFlagBytes);
}

MachineMemory::Ring& MachineMemory::ring(std::size_t from, std::size_t to) const {
  return reinterpret_cast<Ring*>(mapping_.data() + ranks_ * kFlagBytes)[to * ranks_ + from];
}

std::byte* MachineMemory::ring_data(std::size_t from, std::size_t to) const {
  return mapping_.data() + control_bytes_for(ranks_) + (to * ranks_ + from) * ring_bytes_;
}

ShmConnection::ShmConnection(Fd socket, const MachineMemory& memory, std::size_t self,
                             std::size_t peer)
    : Connection(std::move(socket)),
      in_(memory.ring(peer, self)),
      out_(memory.ring(self, peer)),
      in_data_(memory.ring_data(peer, self)),
      out_data_(memory.ring_data(self, peer)),
      capacity_(memory.ring_bytes()),
      peer_asleep_(memory.asleep(peer)) {}

Moved ShmConnection::read(std::span<const iovec> parts) {
  std::size_t ready =
      std::min<std::size_t>(in_.written.load(std::memory_order_acquire) - taken_, capacity_);
  if (ready == 0) return {.ended = ended_};
  std::size_t bytes =
      transfer(parts, ready, capacity_, taken_, in_.taken,
               [&](std::size_t at, std::byte* to, auto n) { copy_bytes(to, in_data_ + at, n); });
  store_load_fence();
  if (in_.full.load(std::memory_order_relaxed)) {
    in_.full.exchange(0);
    wake_if_asleep();
  }
  return {.bytes = bytes};
}

Moved ShmConnection::write(std::span<const iovec> parts) {
  std::size_t wanted = 0;
  for (const iovec& part : parts) wanted += part.iov_len;
  auto room = [&] { return capacity_ - std::min<std::size_t>(written_ - peer_taken_, capacity_); };
  if (room() < wanted) peer_taken_ = out_.taken.load(std::memory_order_acquire);
  if (room() == 0) {
    out_.full.store(1, std::memory_order_relaxed);
    store_load_fence();
    peer_taken_ = out_.taken.load(std::memory_order_acquire);
    if (room() == 0) return {};
  }
  std::size_t bytes = transfer(
      parts, room(), capacity_, written_, out_.written,
      [&](std::size_t at, std::byte* from, auto n) { copier_.copy(out_data_ + at, from, n); });
  store_load_fence();
  wake_if_asleep();
  return {.bytes = bytes};
}

void ShmConnection::wake_if_asleep() {
  if (peer_asleep_.load(std::memory_order_relaxed) && peer_asleep_.exchange(0)) wake_peer();
}

void ShmConnection::share(std::uint64_t name, std::shared_ptr<Fd> memory) {
  shares_.emplace_back(name, std::move(memory));
  retry_shares();
}

void ShmConnection::retry_shares() {
  while (!shares_.empty()) {
    Moved moved = send_word(fd(), shares_.front().first, shares_.front().second->get());
    if (moved.bytes == 0 && !moved.ended) return;
    shares_.pop_front();
  }
}

void ShmConnection::serve_socket(const std::function<void(std::uint64_t, Fd)>& on_shared) {
  for (;;) {
    std::uint64_t name = 0;
    Fd memory;
    Moved moved = receive_word(fd(), name, memory);
    // A peer that closes with words unread leaves a reset, which comes before its last words.
    if (moved.error == ECONNRESET) continue;
    ended_ = moved.ended;
    if (moved.bytes == 0) return;
    if (name != 0) on_shared(name, std::move(memory));
  }
}

}  // namespace allsum
