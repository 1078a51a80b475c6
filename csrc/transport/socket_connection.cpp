#include "transport/socket_connection.h"

#include <fcntl.h>

#include <array>
#include <cstring>

namespace allsum {

SocketConnection::SocketConnection(Fd socket, Traits traits)
    : Connection(std::move(socket), traits) {
  ::fcntl(fd(), F_SETFL, O_NONBLOCK);  // macOS lets a send wait for room despite MSG_DONTWAIT.
}

// Joining a few bytes here is quicker than having the kernel gather them.
IoResult SocketConnection::write(std::span<const iovec> parts) {
  std::array<std::byte, 2048> joined;
  iovec whole{joined.data(), 0};
  for (const iovec& part : parts) {
    if (part.iov_len > joined.size() - whole.iov_len) return socket_write(fd(), parts);
    std::memcpy(joined.data() + whole.iov_len, part.iov_base, part.iov_len);
    whole.iov_len += part.iov_len;
  }
  return socket_write(fd(), {&whole, 1});
}

std::unique_ptr<Connection> make_socket_connection(ConnectionOptions options) {
  return std::make_unique<SocketConnection>(std::move(options.socket));
}

}  // namespace allsum
