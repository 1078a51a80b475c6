// The transport between the ranks of one machine. Bytes go through shared memory. A Unix socket
// beside it wakes a sleeping peer, carries descriptors, and ends when the peer dies.
#include <deque>

#include "kernels/adaptive_copy.h"
#include "kernels/reduce.h"
#include "transport/connection.h"
#include "transport/shm/machine_memory.h"

namespace allsum {
namespace {

// Progress is published after this many bytes, so that the reader starts while the writer goes on.
constexpr std::size_t kBurstBytes = 32 << 10;

class ShmConnection final : public Connection {
 public:
  ShmConnection(Fd socket, std::shared_ptr<MachineMemory> memory, std::size_t peer)
      : Connection(std::move(socket),
                   {.in_memory = true, .buffers_input = true, .end_proves_death = true}),
        memory_(std::move(memory)),
        in_(memory_->queue(peer, memory_->self())),
        out_(memory_->queue(memory_->self(), peer)),
        in_data_(memory_->data(peer, memory_->self())),
        out_data_(memory_->data(memory_->self(), peer)),
        capacity_(memory_->capacity()),
        asleep_(memory_->asleep(memory_->self())),
        peer_asleep_(memory_->asleep(peer)) {}

  IoResult read(std::span<const iovec> parts) override;
  IoResult write(std::span<const iovec> parts) override;
  void on_readable(const MemoryReceiver& receive) override;

  bool has_input() const override {
    return ended_ || in_.written.load(std::memory_order_relaxed) != taken_;
  }
  void set_asleep(bool asleep) override { asleep_.store(asleep, std::memory_order_relaxed); }
  void wake_peer() override { send_word(fd(), 0, -1); }

  void share_memory(std::uint64_t name, std::shared_ptr<Fd> memory) override {
    unshared_.emplace_back(name, std::move(memory));
    send_descriptors();
  }
  std::optional<std::string> check_health() override {
    send_descriptors();
    return {};
  }

 private:
  void send_descriptors();
  void wake_if_asleep() {
    if (peer_asleep_.load(std::memory_order_relaxed) && peer_asleep_.exchange(0)) wake_peer();
  }

  std::shared_ptr<MachineMemory> memory_;
  MachineMemory::Queue &in_, &out_;
  std::byte *in_data_, *out_data_;
  std::size_t capacity_;
  std::atomic<std::uint32_t>&asleep_, &peer_asleep_;
  std::uint64_t taken_ = 0, written_ = 0, peer_taken_ = 0;
  AdaptiveCopy copier_;
  bool ended_ = false;
  // Descriptors that wait for room in the socket, with their names.
  std::deque<std::pair<std::uint64_t, std::shared_ptr<Fd>>> unshared_;
};

// Calls `copy(offset in the queue, address in parts, bytes)` for up to `limit` bytes, and publishes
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

IoResult ShmConnection::read(std::span<const iovec> parts) {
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

IoResult ShmConnection::write(std::span<const iovec> parts) {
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

void ShmConnection::send_descriptors() {
  for (; !unshared_.empty(); unshared_.pop_front()) {
    const auto& [name, memory] = unshared_.front();
    const IoResult moved = send_word(fd(), name, memory->get());
    if (moved.bytes == 0 && !moved.ended) return;
  }
}

// Empties the socket. A descriptor arrives invalid if this process had no room for it.
void ShmConnection::on_readable(const MemoryReceiver& receive) {
  for (;;) {
    std::uint64_t name = 0;
    Fd memory;
    IoResult moved = receive_word(fd(), name, memory);
    // A peer that closes with input unread causes a reset, reported before the last that it sent.
    if (moved.error == ECONNRESET) continue;
    ended_ = moved.ended;
    if (moved.bytes == 0) return;
    if (name != 0) receive(name, std::move(memory));
  }
}

}  // namespace

std::unique_ptr<Connection> make_shm_connection(ConnectionOptions options) {
  if (!options.machine) throw std::invalid_argument("shm needs the machine's shared memory");
  return std::make_unique<ShmConnection>(std::move(options.socket), std::move(options.machine),
                                         options.local_peer);
}

}  // namespace allsum
