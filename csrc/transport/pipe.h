// A two-way byte stream to one peer that never blocks: a socket, or rings in shared memory.
#pragma once

#include "base/os.h"

namespace allsum {

class Pipe {
 public:
  explicit Pipe(Fd socket) : socket_(std::move(socket)) {}
  virtual ~Pipe() = default;

  int fd() const { return socket_.get(); }
  void close() { socket_ = {}; }
  virtual bool reads_are_free() const { return false; }
  virtual Moved read(std::span<const iovec> parts) { return socket_read(fd(), parts); }
  virtual Moved write(std::span<const iovec> parts) { return socket_write(fd(), parts); }

 private:
  Fd socket_;
};

}  // namespace allsum
