// What os.cpp needs of os_linux.cpp or os_darwin.cpp. Those two also define the parts of os.h that
// have nothing in common, such as `Poller`.
#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <cstddef>
#include <system_error>

namespace allsum::platform {

extern const int kEndOfBatch;  // A flag for sendmsg.

int open_nameless_memory();
void keep_from_children(void* data, std::size_t bytes);
// A recvmsg that does not wait, and yields the data even if there is no room for its descriptor.
ssize_t receive_descriptor(int fd, msghdr& message);
void name_thread(const char* name);

inline int checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

}  // namespace allsum::platform
