// Non-blocking datagram sockets.
#pragma once

#include <optional>
#include <span>

#include "base/serial.h"
#include "coded/datagram.h"

namespace allsum::coded {

struct Arrival {
  std::size_t bytes;  // Zero if it did not fit.
  Nanos time;         // When the kernel got it, on the steady clock.
};

void stamp_arrivals(int fd);
std::optional<Arrival> receive_datagram(int fd, std::span<std::byte> room);

// Returns false if the socket has no room. Any other failure is treated as a lost datagram.
bool send_datagram(int fd, Bytes datagram);

}  // namespace allsum::coded
