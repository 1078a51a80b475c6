#include "coded/udp.h"

#include <sys/socket.h>
#include <sys/time.h>

#include <algorithm>
#include <cerrno>

namespace allsum::coded {

void stamp_arrivals(int fd) {
  const int on = 1;
  ::setsockopt(fd, SOL_SOCKET, SO_TIMESTAMP, &on, sizeof on);
}

std::optional<Arrival> receive_datagram(int fd, std::span<std::byte> room) {
  iovec part{room.data(), room.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(timeval))];
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = control;
  message.msg_controllen = sizeof control;
  const ssize_t bytes = ::recvmsg(fd, &message, MSG_DONTWAIT);
  if (bytes < 0) return std::nullopt;

  Arrival arrival{message.msg_flags & MSG_TRUNC ? 0 : static_cast<std::size_t>(bytes), now_ns()};
  if (const cmsghdr* note = CMSG_FIRSTHDR(&message); note && note->cmsg_type == SCM_TIMESTAMP) {
    // The kernel stamps by the wall clock, which may be set at any time: trust only a modest age.
    timeval then;
    std::memcpy(&then, CMSG_DATA(note), sizeof then);
    const std::chrono::nanoseconds wall = std::chrono::system_clock::now().time_since_epoch();
    const Nanos age = wall.count() - then.tv_sec * kSecond - then.tv_usec * 1000;
    // Reading this clock last errs towards a late arrival, which unlike an early one is harmless.
    arrival.time = now_ns() - std::clamp(age, {}, kSecond);
  }
  return arrival;
}

bool send_datagram(int fd, Bytes datagram) {
  return ::send(fd, datagram.data(), datagram.size(), MSG_DONTWAIT) >= 0 ||
         (errno != EAGAIN && errno != EINTR);
}

}  // namespace allsum::coded
