// A two-way byte stream to one peer that never blocks: a socket, or rings in shared memory.
#pragma once

#include <array>
#include <cstring>

#include "base/os.h"

namespace allsum {

class Connection {
 public:
  explicit Connection(Fd socket) : socket_(std::move(socket)) {}
  virtual ~Connection() = default;

  int fd() const { return socket_.get(); }
  void close() { socket_ = {}; }
  virtual bool reads_are_free() const { return false; }
  virtual Moved read(std::span<const iovec> parts) { return socket_read(fd(), parts); }

  // A few bytes are joined here more quickly than the kernel gathers them.
  virtual Moved write(std::span<const iovec> parts) {
    std::array<std::byte, 2048> joined;
    iovec whole{joined.data(), 0};
    for (const iovec& part : parts) {
      if (part.iov_len > joined.size() - whole.iov_len) return socket_write(fd(), parts);
      std::memcpy(joined.data() + whole.iov_len, part.iov_base, part.iov_len);
      whole.iov_len += part.iov_len;
    }
    return socket_write(fd(), {&whole, 1});
  }

 private:
  Fd socket_;
};

}  // namespace allsum
