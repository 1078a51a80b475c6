// The TCP transport: socket options, the kernel's counters, and noticing a lost link.
#pragma once

#include "transport/socket_connection.h"

namespace allsum {

// The one place that reads TCP_INFO. Returns nothing, and leaves errno set, if the kernel refuses.
std::optional<ConnectionCounters> read_tcp_counters(int fd);

class TcpConnection : public SocketConnection {
 public:
  explicit TcpConnection(ConnectionOptions options, Traits traits = {});

  std::optional<std::string> check_health() override;
  std::optional<std::uint64_t> unacknowledged() const override;
  std::optional<ConnectionCounters> counters() const override;
};

}  // namespace allsum
