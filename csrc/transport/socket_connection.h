// A connection over any stream socket. A rank's messages to itself use it as it is.
#pragma once

#include "transport/connection.h"

namespace allsum {

class SocketConnection : public Connection {
 public:
  explicit SocketConnection(Fd socket, Traits traits = {});

  IoResult read(std::span<const iovec> parts) override { return socket_read(fd(), parts); }
  IoResult write(std::span<const iovec> parts) override;
};

}  // namespace allsum
