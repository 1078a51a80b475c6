// A lane's stream, carried as frames on other lanes while its own path is down.
//
// The frames need no credit and no relay window, so they cannot deadlock with what they carry.
// The tunnel's own window bounds what relays hold. If a frame is dropped on the way, the tunnel
// falls silent, and is replaced like any other connection.
#pragma once

#include <map>

#include "transport/connection.h"
#include "transport/frame.h"

namespace allsum {

class Tunnel final : public Connection {
 public:
  struct Spec {
    std::uint32_t lane;  // Its number.
    std::uint64_t generation;
    Route route;
    std::size_t window;
  };
  using Sender = std::function<void(const Route&, Frame)>;

  // The end that opens a tunnel sends no data until the other has `answered`.
  Tunnel(Spec spec, Pool& pool, Sender send, bool answered);

  Hop first_hop() const { return spec_.route.front(); }
  void receive(Frame frame);  // Throws Malformed.

  IoResult read(std::span<const iovec> parts) override;
  IoResult write(std::span<const iovec> parts) override;
  bool has_input() const override { return !input_.empty() && input_.begin()->first <= read_; }
  std::optional<std::uint64_t> unacknowledged() const override { return {}; }
  std::optional<ConnectionCounters> counters() const override;

 private:
  void send(Frame frame);

  const Spec spec_;
  Pool& pool_;
  const Sender send_;
  bool answered_;
  std::map<std::uint64_t, Frame> input_;  // By position: parallel lanes may reorder them.
  std::uint64_t read_ = 0, reported_ = 0, written_ = 0, acknowledged_ = 0;
  Time last_read_ = Clock::now();
};

}  // namespace allsum
