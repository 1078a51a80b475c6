#include "transport/tcp/tcp_connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

namespace allsum {
namespace {

// Long enough to ride out a link's flap, short enough that a fault is named within 15 s.
constexpr int kLostAfterS = 8;
constexpr int kIdleProbeS = 2;

// A failure only loses a refinement.
void set_option(int fd, int name, int value, int level = IPPROTO_TCP) {
  ::setsockopt(fd, level, name, &value, sizeof value);
}

}  // namespace

#ifdef __APPLE__

// Bytes in flight count as both delivered and unsent, and the round trip is an average.
std::optional<ConnectionCounters> read_tcp_counters(int fd) {
  tcp_connection_info info{};
  socklen_t size = sizeof info;
  if (::getsockopt(fd, IPPROTO_TCP, TCP_CONNECTION_INFO, &info, &size) < 0) return {};
  return ConnectionCounters{.from_kernel = true,
                            .delivered = info.tcpi_txbytes - info.tcpi_txretransmitbytes,
                            .received = info.tcpi_rxbytes,
                            .unsent = info.tcpi_snd_sbbytes,
                            .unacknowledged = info.tcpi_snd_sbbytes,
                            .segment_bytes = info.tcpi_maxseg,
                            .packets_in = static_cast<std::uint32_t>(info.tcpi_rxpackets),
                            .round_trip_s = info.tcpi_srtt / 1e3};
}

// macOS does not report a peer's silence, so the kernel judges: a read fails with ETIMEDOUT.
static void detect_loss(int fd) {
  set_option(fd, TCP_KEEPALIVE, kIdleProbeS);
  set_option(fd, TCP_KEEPCNT, kLostAfterS - kIdleProbeS);
  set_option(fd, TCP_RXT_CONNDROPTIME, kLostAfterS);
}

#else

std::optional<ConnectionCounters> read_tcp_counters(int fd) {
  // The C library's struct may end before the newer fields, so those are read at their offsets.
  char raw[std::max<std::size_t>(sizeof(tcp_info), 228)] = {};
  socklen_t size = sizeof raw;
  if (::getsockopt(fd, IPPROTO_TCP, TCP_INFO, raw, &size) < 0) return {};
  auto field = [&]<class T>(T value, std::size_t offset) {
    std::memcpy(&value, raw + offset, sizeof value);
    return value;
  };
  auto u32 = [&](std::size_t offset) { return field(std::uint32_t{}, offset); };
  auto u64 = [&](std::size_t offset) { return field(std::uint64_t{}, offset); };
  const tcp_info info = field(tcp_info{}, 0);
  int queued = 0;
  ::ioctl(fd, TIOCOUTQ, &queued);
  // A stopped rank's kernel answers probes of its full window, but they are sent ever more rarely.
  // So the time since the last answer means nothing unless something has gone unanswered.
  const bool ignored = info.tcpi_retransmits > 0 || info.tcpi_probes >= 2;
  const std::uint32_t quiet_ms = std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv);
  const std::uint64_t sacked = std::uint64_t{info.tcpi_sacked} * info.tcpi_snd_mss;
  return ConnectionCounters{.from_kernel = info.tcpi_snd_mss != 0,
                            .delivered = u64(120) + sacked,  // tcpi_bytes_acked
                            .received = u64(128),            // tcpi_bytes_received
                            .unsent = u32(144),              // tcpi_notsent_bytes
                            .unacknowledged = static_cast<std::uint64_t>(queued),
                            .segment_bytes = info.tcpi_snd_mss,
                            .packets_in = u32(152),          // tcpi_data_segs_in
                            .packets_early = u32(224),       // tcpi_rcv_ooopack
                            .round_trip_s = u32(148) / 1e6,  // tcpi_min_rtt
                            .busy_s = u64(168) / 1e6,        // tcpi_busy_time
                            .refused_s = u64(176) / 1e6,     // tcpi_rwnd_limited
                            .silent_s = ignored ? quiet_ms / 1e3 : 0};
}

// `check_health` judges the link, long before the kernel would. Without counters the kernel has
// to, and it also gives up on a peer that is stopped for that long with its window full.
static void detect_loss(int fd) {
  const bool counted = read_tcp_counters(fd).value_or(ConnectionCounters{}).from_kernel;
  set_option(fd, TCP_KEEPIDLE, kIdleProbeS);
  set_option(fd, TCP_KEEPCNT, counted ? 127 : kLostAfterS - kIdleProbeS);
  if (!counted) set_option(fd, TCP_USER_TIMEOUT, kLostAfterS * 1000);
}

#endif

TcpConnection::TcpConnection(ConnectionOptions options, Traits traits)
    : SocketConnection(std::move(options.socket), traits) {
  set_option(fd(), TCP_NODELAY, 1);
  set_option(fd(), TCP_NOTSENT_LOWAT, static_cast<int>(options.batch_bytes));
  set_option(fd(), SO_KEEPALIVE, 1, SOL_SOCKET);
  set_option(fd(), TCP_KEEPINTVL, 1);
  detect_loss(fd());
}

std::optional<std::string> TcpConnection::check_health() {
  if (counters()->silent_s <= kLostAfterS) return {};
  return "nothing was acknowledged for " + std::to_string(kLostAfterS) + " s";
}

std::optional<std::uint64_t> TcpConnection::unacknowledged() const {
  const ConnectionCounters now = *counters();
  return now.from_kernel ? std::optional(now.unacknowledged) : std::nullopt;
}

std::optional<ConnectionCounters> TcpConnection::counters() const {
  const auto counters = read_tcp_counters(fd());
  return counters && counters->from_kernel ? *counters : ConnectionCounters{};
}

std::unique_ptr<Connection> make_tcp_connection(ConnectionOptions options) {
  return std::make_unique<TcpConnection>(std::move(options));
}

}  // namespace allsum
