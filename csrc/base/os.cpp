#include "base/os.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <mutex>
#include <system_error>
#include <unordered_set>

namespace allsum {
namespace {

int checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

struct OpenFiles {
  std::mutex mutex;
  std::unordered_set<int> fds;
  std::atomic<unsigned> generation = 0;  // Written only in a child, which has one thread.
};

// Never destroyed: threads may still be running while the process exits.
OpenFiles& open_files() {
  static OpenFiles* const files = [] {
    pthread_atfork([] { open_files().mutex.lock(); }, [] { open_files().mutex.unlock(); },
                   [] {
                     OpenFiles& inherited = open_files();
                     for (int fd : inherited.fds) ::close(fd);
                     inherited.fds.clear();
                     ++inherited.generation;
                     inherited.mutex.unlock();
                   });
    return new OpenFiles;
  }();
  return *files;
}

Moved outcome(ssize_t result) {
  if (result > 0) return {.bytes = static_cast<std::size_t>(result)};
  if (result == 0) return {.ended = true};
  if (errno == EAGAIN || errno == EINTR) return {};
  return {.ended = true, .error = errno};
}

msghdr message_of(std::span<const iovec> parts) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return message;
}

void set_option(int fd, int level, int name, int value) {
  // A failure only loses a refinement, or means that the socket is not TCP.
  ::setsockopt(fd, level, name, &value, sizeof value);
}

}  // namespace

Fd::Fd(int fd) : fd_(fd) {
  std::lock_guard lock(open_files().mutex);
  open_files().fds.insert(fd);
}

Fd::~Fd() {
  if (fd_ < 0) return;
  std::lock_guard lock(open_files().mutex);
  open_files().fds.erase(fd_);
  ::close(fd_);
}

int Fd::release() {
  std::lock_guard lock(open_files().mutex);
  open_files().fds.erase(fd_);
  return std::exchange(fd_, -1);
}

unsigned fork_generation() { return open_files().generation.load(std::memory_order_relaxed); }

Fd create_shared_memory(std::size_t bytes) {
  Fd memory(checked(::memfd_create("allsum", MFD_CLOEXEC), "creating shared memory"));
  checked(::ftruncate(memory.get(), static_cast<off_t>(bytes)), "sizing shared memory");
  return memory;
}

Mapping::Mapping(const Fd& memory, std::size_t bytes) : bytes_(bytes) {
  struct stat status {};
  checked(::fstat(memory.get(), &status), "inspecting shared memory");
  if (static_cast<std::size_t>(status.st_size) != bytes) {
    throw std::system_error(EINVAL, std::generic_category(), "shared memory of another size");
  }
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  checked(data == MAP_FAILED ? -1 : 0, "mapping shared memory");
  ::madvise(data, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(data);
}

Mapping::~Mapping() {
  if (data_) ::munmap(data_, bytes_);
}

Poller::Poller() : fd_(checked(::epoll_create1(EPOLL_CLOEXEC), "creating a poller")) {}

void Poller::add(int fd, void* tag) {
  epoll_event event{.events = EPOLLIN, .data = {.ptr = tag}};
  checked(::epoll_ctl(fd_.get(), EPOLL_CTL_ADD, fd, &event), "watching a descriptor");
}

void Poller::change(int fd, void* tag, bool read, bool write) {
  epoll_event event{.events = (read ? EPOLLIN : 0u) | (write ? EPOLLOUT : 0u),
                    .data = {.ptr = tag}};
  checked(::epoll_ctl(fd_.get(), EPOLL_CTL_MOD, fd, &event), "watching a descriptor");
}

void Poller::remove(int fd) { ::epoll_ctl(fd_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::span<Poller::Event> Poller::wait(std::span<Event> events, Duration timeout) {
  std::array<epoll_event, 64> raw;
  auto ms = std::max<long>(0, std::chrono::ceil<std::chrono::milliseconds>(timeout).count());
  auto room = static_cast<int>(std::min(raw.size(), events.size()));
  int count = std::max(0, ::epoll_wait(fd_.get(), raw.data(), room, static_cast<int>(ms)));
  for (int i = 0; i < count; ++i) {
    events[i] = {raw[i].data.ptr, (raw[i].events & ~EPOLLOUT) != 0,
                 (raw[i].events & EPOLLOUT) != 0};
  }
  return events.first(count);
}

Waker::Waker() : fd_(checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "creating a waker")) {}

void Waker::wake() { ::eventfd_write(fd_.get(), 1); }

void Waker::clear() {
  eventfd_t ignored;
  ::eventfd_read(fd_.get(), &ignored);
}

Moved socket_read(int fd, std::span<const iovec> parts) {
  msghdr message = message_of(parts);
  return outcome(::recvmsg(fd, &message, MSG_DONTWAIT));
}

Moved socket_write(int fd, std::span<const iovec> parts) {
  // MSG_EOR keeps the kernel from appending to an unsent buffer, which would dodge the low-water
  // mark and let tens of kilobytes queue where we cannot reorder them.
  msghdr message = message_of(parts);
  return outcome(::sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL | MSG_EOR));
}

Moved send_word(int fd, std::uint64_t word, int attached) {
  iovec part{&word, sizeof word};
  msghdr message = message_of({&part, 1});
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  if (attached >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &attached, sizeof(int));
  }
  ssize_t result = ::sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  return result < 0 && errno == ETOOMANYREFS ? Moved{} : outcome(result);
}

Moved receive_word(int fd, std::uint64_t& word, Fd& attached) {
  iovec part{&word, sizeof word};
  msghdr message = message_of({&part, 1});
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  message.msg_control = control;
  message.msg_controllen = CMSG_LEN(sizeof(int));
  Moved moved = outcome(::recvmsg(fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
  cmsghdr* rights = moved.bytes ? CMSG_FIRSTHDR(&message) : nullptr;
  if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int received;
    std::memcpy(&received, CMSG_DATA(rights), sizeof received);
    attached = Fd(received);
  }
  return moved;
}

void tune_tcp(int fd, int unsent_bytes) {
  set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, unsent_bytes);
  set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 2);
  set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  // We judge the link ourselves, long before the kernel gives up. If it gave up first, it would
  // answer a mended cable with a reset, which the peer takes for proof of our death.
  set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 127);
}

Duration tcp_silence(int fd) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (::getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) < 0) return {};
  // A stopped rank's kernel answers probes of its full window, but they come ever more rarely:
  // time since the last answer means nothing unless something has gone unanswered.
  if (info.tcpi_retransmits == 0 && info.tcpi_probes < 2) return {};
  return std::chrono::milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
}

std::string raw_tcp_info(int fd) {
  std::string info(256, 0);
  auto size = static_cast<socklen_t>(info.size());
  info.resize(::getsockopt(fd, IPPROTO_TCP, TCP_INFO, info.data(), &size) < 0 ? 0 : size);
  return info;
}

void prepare_background_thread() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "allsum");
}

}  // namespace allsum
