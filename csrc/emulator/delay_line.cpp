#include "emulator/delay_line.h"

#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <deque>
#include <random>
#include <system_error>

namespace allsum::emulator {
namespace {

using namespace std::chrono_literals;

constexpr int kBatch = 16;
constexpr std::size_t kFrameBytes = 66 << 10;  // The largest batch of segments, with its headers.
constexpr std::size_t kMaxHeldBytes = std::size_t{1} << 30;  // In one direction.
constexpr int kSocketBytes = 64 << 20;
// Under load, rounds are a quarter of the shortest latency apart, but no more than this.
constexpr Duration kLongestTick = 1ms;
// Below this latency, looking for arrivals often enough would cost more than waking for each.
constexpr Duration kShortestSleep = 200us;
constexpr Duration kLongestSleep = 2ms;

void check(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
}

int set_option(int fd, int level, int name, int value) {
  return ::setsockopt(fd, level, name, &value, sizeof value);
}

Fd open_packet_socket(int interface) {
  int raw = ::socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  check(raw, "opening a packet socket");
  Fd fd(raw);
  check(set_option(raw, SOL_PACKET, PACKET_VNET_HDR, 1), "asking for offload headers");
  check(set_option(raw, SOL_SOCKET, SO_TIMESTAMPNS, 1), "asking for time stamps");
  // What we send counts against the socket while it waits at the next switch's port. Only the
  // machine's own root may exceed the system's limits.
  for (auto [forced, plain] : {std::pair{SO_RCVBUFFORCE, SO_RCVBUF}, {SO_SNDBUFFORCE, SO_SNDBUF}}) {
    if (set_option(raw, SOL_SOCKET, forced, kSocketBytes) < 0) {
      set_option(raw, SOL_SOCKET, plain, kSocketBytes);
    }
  }
  sockaddr_ll address{};
  address.sll_family = AF_PACKET;
  address.sll_protocol = htons(ETH_P_ALL);
  address.sll_ifindex = interface;
  check(::bind(raw, reinterpret_cast<sockaddr*>(&address), sizeof address), "binding a socket");
  return fd;
}

bool is_tcp(std::span<const char> frame) {
  constexpr std::size_t kOffloadHeaderBytes = 10, kIp = kOffloadHeaderBytes + ETH_HLEN;
  constexpr std::size_t kProtocol4 = kIp + 9, kProtocol6 = kIp + 6;
  if (frame.size() <= kProtocol4) return false;
  std::uint16_t type;
  std::memcpy(&type, &frame[kIp - sizeof type], sizeof type);
  return (type == htons(ETH_P_IP) && frame[kProtocol4] == IPPROTO_TCP) ||
         (type == htons(ETH_P_IPV6) && frame[kProtocol6] == IPPROTO_TCP);
}

// Room for one call's worth of arrivals, which all directions share.
class ReceiveBatch {
 public:
  // Returns how many frames it now holds.
  int fill(int fd) {
    for (int i = 0; i < kBatch; ++i) {
      parts_[i] = {bytes_.data() + i * kFrameBytes, kFrameBytes};
      msghdr& header = messages_[i].msg_hdr;
      header.msg_iov = &parts_[i];
      header.msg_iovlen = 1;
      header.msg_control = &stamps_[i];
      header.msg_controllen = sizeof(Stamp);
    }
    int count = ::recvmmsg(fd, messages_.data(), kBatch, 0, nullptr);
    now_ = Clock::now();
    wall_ = std::chrono::system_clock::now().time_since_epoch();
    return std::max(count, 0);
  }

  std::span<const char> frame(int i) const {
    return {bytes_.data() + i * kFrameBytes, messages_[i].msg_len};
  }

  // The stamp is of the wall clock, which may be set back: a frame is never from the future.
  Time arrival(int i) const {
    const cmsghdr* control = CMSG_FIRSTHDR(&messages_[i].msg_hdr);
    if (!control || control->cmsg_type != SCM_TIMESTAMPNS) return now_;
    timespec stamp;
    std::memcpy(&stamp, CMSG_DATA(control), sizeof stamp);
    Duration age = wall_ - stamp.tv_sec * 1s - stamp.tv_nsec * 1ns;
    return now_ - std::max(age, Duration::zero());
  }

 private:
  struct alignas(cmsghdr) Stamp {
    char bytes[CMSG_SPACE(sizeof(timespec))];
  };

  std::vector<char> bytes_ = std::vector<char>(kBatch * kFrameBytes);
  std::array<mmsghdr, kBatch> messages_{};
  std::array<iovec, kBatch> parts_{};
  std::array<Stamp, kBatch> stamps_{};
  Time now_;
  Duration wall_{};
};

}  // namespace

class DelayLine::Direction {
 public:
  Direction(int from, int to, const DelayOptions& options)
      : from_(from), to_(to), options_(options), random_(options.seed) {}

  // Reads what has arrived, up to 16 batches. Returns how many frames found no room.
  int receive(ReceiveBatch& batch) {
    int refused = 0;
    for (int round = 0, count = kBatch; round < 16 && count == kBatch; ++round) {
      count = batch.fill(from_);
      for (int i = 0; i < count; ++i) {
        if (held_bytes_ > kMaxHeldBytes) {
          ++refused;
        } else {
          admit(batch.frame(i), batch.arrival(i));
        }
      }
    }
    return refused;
  }

  Time due() const { return frames_.empty() ? Time::max() : frames_.front().due; }

  // Sends what is due by `horizon`, and returns when the next frame is.
  Time send(Time horizon) {
    while (due() <= horizon) {
      std::array<mmsghdr, kBatch> messages{};
      std::array<iovec, kBatch> parts;
      int count = 0;
      for (Frame& frame : frames_) {
        if (count == kBatch || frame.due > horizon) break;
        parts[count] = {frame.bytes.data(), frame.bytes.size()};
        messages[count].msg_hdr.msg_iov = &parts[count];
        messages[count++].msg_hdr.msg_iovlen = 1;
      }
      int sent = ::sendmmsg(to_, messages.data(), count, 0);
      if (sent < 0 && errno == EAGAIN) return horizon + kShortestSleep;
      // Any other error means that the cable is pulled, and the frame is lost.
      for (int i = 0; i < std::max(sent, 1); ++i) {
        held_bytes_ -= frames_.front().bytes.size();
        frames_.pop_front();
      }
    }
    return due();
  }

 private:
  struct Frame {
    Time due;
    std::vector<char> bytes;
  };

  void admit(std::span<const char> bytes, Time arrival) {
    // Stamps from two processors may cross, and must not reorder anything by themselves.
    latest_ = std::max(latest_, arrival + options_.latency);
    bool spared = options_.spare_tcp && is_tcp(bytes);
    auto happens = [&](double chance) {
      return !spared && chance > 0 && (random_() >> 11) * 0x1p-53 < chance;
    };
    if (happens(options_.loss)) return;
    for (int copies = happens(options_.duplicate) ? 2 : 1; copies > 0; --copies) {
      Time due = happens(options_.reorder) ? latest_ + options_.hold : latest_;
      auto place = frames_.end();
      while (place != frames_.begin() && std::prev(place)->due > due) --place;
      frames_.insert(place, Frame{due, {bytes.begin(), bytes.end()}});
      held_bytes_ += bytes.size();
    }
  }

  int from_;
  int to_;
  DelayOptions options_;
  std::mt19937_64 random_;
  std::deque<Frame> frames_;  // In the order in which they are due.
  std::size_t held_bytes_ = 0;
  Time latest_{};
};

DelayLine::DelayLine() { poller_.add(waker_.fd(), nullptr); }

DelayLine::~DelayLine() {
  stopping_ = true;
  waker_.wake();
  if (thread_.joinable()) thread_.join();
}

void DelayLine::join(int near, int far, const DelayOptions& outward, const DelayOptions& back) {
  int first = sockets_.emplace_back(open_packet_socket(near)).get();
  int second = sockets_.emplace_back(open_packet_socket(far)).get();
  auto add = [this](int from, int to, const DelayOptions& options) {
    directions_.push_back(std::make_unique<Direction>(from, to, options));
    poller_.add(from, directions_.back().get());
    shortest_ = std::min(shortest_, options.latency);
  };
  add(first, second, outward);
  add(second, first, back);
}

void DelayLine::start() { thread_ = std::thread(&DelayLine::run, this); }

std::uint64_t DelayLine::overflowed() {
  for (const Fd& socket : sockets_) {
    tpacket_stats counts{};  // Reading resets them.
    socklen_t size = sizeof counts;
    ::getsockopt(socket.get(), SOL_PACKET, PACKET_STATISTICS, &counts, &size);
    overflowed_ += counts.tp_drops;
  }
  return overflowed_;
}

void DelayLine::run() {
  prepare_background_thread();
  ::prctl(PR_SET_NAME, "delay line");
  ::prctl(PR_SET_TIMERSLACK, 1);
  // Busy ranks must not delay frames. Without the right to raise the priority, this does nothing.
  ::setpriority(PRIO_PROCESS, 0, ::getpriority(PRIO_PROCESS, 0) - 10);
  const Duration tick = std::min(shortest_ / 4, kLongestTick);
  ReceiveBatch batch;
  std::array<Poller::Event, 64> events;
  Time last_sending{};
  while (!stopping_) {
    for (std::size_t seen = 0; seen < directions_.size(); seen += events.size()) {
      auto ready = poller_.wait(events, Duration::zero());
      for (const Poller::Event& event : ready) {
        if (event.tag) overflowed_ += static_cast<Direction*>(event.tag)->receive(batch);
      }
      if (ready.size() < events.size()) break;
    }
    // Under load, half of the frames go a little early, so that the mean delay is true.
    Time now = Clock::now(), next = Time::max();
    Time horizon = now - last_sending < 2 * tick ? now + tick / 2 : now;
    for (auto& direction : directions_) {
      if (direction->due() <= horizon) last_sending = now;
      next = std::min(next, direction->send(horizon));
    }
    if (next == Time::max()) {
      sleep_until(now + 1h, true);
    } else if (shortest_ < kShortestSleep) {
      sleep_until(next, true);
    } else {
      // Whatever arrives during the sleep is not due before its end.
      sleep_until(std::clamp(next, last_sending + tick, now + std::min(shortest_, kLongestSleep)),
                  false);
    }
  }
}

void DelayLine::sleep_until(Time wake, bool or_arrival) {
  Duration left = std::max(wake - Clock::now(), Duration::zero());
  timespec timeout{left / 1s, left % 1s / 1ns};
  pollfd arrivals{poller_.fd(), POLLIN, 0};
  ::ppoll(&arrivals, or_arrival ? 1 : 0, &timeout, nullptr);
}

}  // namespace allsum::emulator
