#include "transport/lane.h"

#include <algorithm>
#include <array>

namespace allsum {
namespace {

// Each read from a socket asks for this much beyond the current payload: enough for many control
// frames in one system call, and little enough that a large payload is hardly copied twice.
constexpr std::size_t kReadAhead = 4096;
// Between frames it asks for this much. Copying it again costs no more than a second system call.
constexpr std::size_t kFirstRead = 20 << 10;

// One lane may not keep the others, or the engine's lock, waiting for longer than this takes,
// or on a fast link a few batches. More is read than written in a turn, so that data does not pile
// up in the kernel and fall out of the cache.
constexpr std::size_t kTurnBytes = 512 << 10;
constexpr std::size_t kBatchesRead = 4;

constexpr std::size_t kBatchFrames = 32;

}  // namespace

Lane::Lane(const Spec& spec, std::unique_ptr<Connection> pipe, Pool& pool, Handler& handler)
    : spec_(spec), pipe_(std::move(pipe)), pool_(pool), handler_(handler) {
  expect(Phase::kHeader, &reading_.header, sizeof(Header));
}

void Lane::expect(Phase phase, void* address, std::size_t bytes) {
  phase_ = phase;
  target_ = static_cast<std::byte*>(address);
  missing_ = bytes;
}

Moved Lane::read() {
  std::array<std::byte, kFirstRead> ahead;
  const bool reads_ahead = !pipe_->reads_are_free();
  std::size_t total = 0;
  while (total < std::max(kTurnBytes, kBatchesRead * spec_.batch_bytes)) {
    const bool first = reads_ahead && phase_ == Phase::kHeader;
    const std::size_t asked = first ? 0 : missing_;
    const std::size_t beyond = first ? kFirstRead : reads_ahead ? kReadAhead : 0;
    // After a message, stop if we can: given a moment, the caller may post a receive for the next.
    const bool last = !reads_ahead && placed_by_ && reading_.header.kind == Kind::kEnvelope;
    const iovec parts[] = {{target_, asked}, {ahead.data(), beyond}};
    Moved moved = pipe_->read(std::span(parts).subspan(first));
    if (moved.ended) return {total, true, moved.error ? moved.error : write_error_};
    total += moved.bytes;
    const std::size_t direct = std::min(moved.bytes, asked);
    target_ += direct;
    missing_ -= direct;
    consume({ahead.data(), moved.bytes - direct});
    if (moved.bytes < asked + beyond || last) break;
  }
  return {total};
}

void Lane::consume(Bytes bytes) {
  for (;;) {
    while (missing_ == 0) finish_phase();
    if (bytes.empty()) return;
    const std::size_t step = std::min(missing_, bytes.size());
    target_ = std::copy_n(bytes.data(), step, target_);
    missing_ -= step;
    bytes = bytes.subspan(step);
  }
}

void Lane::finish_phase() {
  const Header& header = reading_.header;
  if (phase_ == Phase::kHeader) {
    require(header.kind <= Kind::kProposal, "a frame of an unknown kind");
    require(header.length <= kMaxPayload, "a frame that is too long");
    require(header.hops <= kMaxHops, "a route that is too long");
    reading_.route.resize(header.hops);
    expect(Phase::kRoute, reading_.route.data(), header.hops * sizeof(Hop));
  } else if (phase_ == Phase::kRoute) {
    Placement placement = header.hops == 0 ? handler_.place(header) : Placement{};
    placed_by_ = placement.client;
    if (!placement.address && header.length) reading_.hold(pool_.take(header.length));
    expect(Phase::kPayload, placement.address ? placement.address : reading_.block.get(),
           header.length);
  } else {
    Frame frame = std::exchange(reading_, {});
    placed_by_ = nullptr;
    expect(Phase::kHeader, &reading_.header, sizeof(Header));
    if (!std::exchange(discard_, false)) handler_.arrived(*this, std::move(frame));
  }
}

void Lane::fill_batch() {
  std::size_t bytes = 0;
  for (const Frame& frame : writing_) bytes += frame.wire_bytes();
  while (writing_.size() < kBatchFrames && bytes < spec_.batch_bytes) {
    if (!control_.empty()) {
      writing_.push_back(std::move(control_.front()));
      control_.pop_front();
    } else if (auto frame = handler_.next_data(*this)) {
      writing_.push_back(std::move(*frame));
    } else {
      return;
    }
    bytes += writing_.back().wire_bytes();
  }
}

bool Lane::write() {
  // Why the peer stopped listening is for the reading side to find out: it may have said bye.
  if (write_ended_) return false;
  const std::size_t turn = std::max(kTurnBytes, spec_.batch_bytes);
  std::size_t total = 0;
  for (blocked_ = false;;) {
    fill_batch();
    if (writing_.empty()) break;
    std::array<iovec, 3 * kBatchFrames> parts;
    std::size_t count = 0, skip = written_;
    auto add = [&](const void* data, std::size_t bytes) {
      const std::size_t skipped = std::min(skip, bytes);
      skip -= skipped;
      if (skipped == bytes) return;
      parts[count++] = {static_cast<char*>(const_cast<void*>(data)) + skipped, bytes - skipped};
    };
    for (const Frame& frame : writing_) {
      add(&frame.header, sizeof(Header));
      add(frame.route.data(), frame.route.size() * sizeof(Hop));
      add(frame.payload, frame.header.length);
    }
    Moved moved = total < turn ? pipe_->write({parts.data(), count}) : Moved{};
    write_ended_ = moved.ended;
    write_error_ = moved.error;
    if (moved.bytes == 0) {
      blocked_ = !moved.ended;
      break;
    }
    total += moved.bytes;
    retire(moved.bytes);
  }
  return total > 0;
}

void Lane::retire(std::size_t bytes) {
  written_ += bytes;
  while (!writing_.empty() && written_ >= writing_.front().wire_bytes()) {
    Frame frame = std::move(writing_.front());
    writing_.pop_front();
    written_ -= frame.wire_bytes();
    handler_.written(frame);
  }
}

void Lane::forget(const Client* client) {
  for (auto* frames : {&control_, &writing_}) {
    for (Frame& frame : *frames) {
      if (frame.client != client) continue;
      frame.client = nullptr;
      if (!frame.block && frame.header.length) frame.hold(pool_.copy(frame.bytes()));
    }
  }
  if (placed_by_ == client) {
    placed_by_ = nullptr;
    discard_ = true;
    reading_.hold(pool_.take(missing_));
    target_ = reading_.block.get();
  }
}

void Lane::abandon() {
  for (Frame& frame : writing_) {
    frame.client = nullptr;
    handler_.written(frame);  // Reopens the relay window that it occupied.
  }
  control_.clear();
  writing_.clear();
  reading_ = {};
  placed_by_ = nullptr;
  blocked_ = false;
  write_ended_ = true;
}

}  // namespace allsum
