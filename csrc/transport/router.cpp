#include "transport/router.h"

#include <algorithm>
#include <array>
#include <system_error>

namespace allsum {
namespace {

// Long enough to ride out a link's flap, short enough that a fault is named within 15 s.
constexpr auto kLostAfter = std::chrono::seconds(8);

constexpr int kMostGuesses = 16;  // In a row, while other lanes wait for the poller.

std::size_t& entry(std::vector<std::size_t>& counts, std::size_t index) {
  if (counts.size() <= index) counts.resize(index + 1);
  return counts[index];
}

}  // namespace

Router::Router(Rank rank, Rank size, Pool& pool, Listener& listener)
    : rank_(rank), size_(size), pool_(pool), listener_(listener) {
  poller_.add(waker_.fd(), nullptr);
}

void Router::join_machine(const Fd& memory, std::size_t ranks, std::size_t self) {
  machine_.emplace(memory, ranks);
  place_on_machine_ = self;
}

void Router::add_ring(const Lane::Spec& spec, Fd socket, std::size_t peer) {
  auto pipe =
      std::make_unique<ShmConnection>(std::move(socket), machine_.value(), place_on_machine_, peer);
  ShmConnection* ring = pipe.get();
  Port& port = add(spec, std::move(pipe));
  port.ring = ring;
  rings_.push_back(&port);
  ring_to_[rank_of(spec.hop)] = &port;
}

void Router::add_socket(const Lane::Spec& spec, Fd socket) {
  tune_tcp(socket.get(), static_cast<int>(spec.batch_bytes));
  add(spec, std::make_unique<Connection>(std::move(socket)));
}

Router::Port& Router::add(const Lane::Spec& spec, std::unique_ptr<Connection> pipe) {
  Lane::Handler& handler = *this;
  Port& port = *ports_.emplace_back(std::make_unique<Port>(spec, std::move(pipe), pool_, handler));
  port.link = &links_[spec.hop];
  port.link->ports.push_back(&port);
  poller_.add(port.pipe().fd(), &port);
  return port;
}

void Router::send(const Route& route, Frame frame) {
  if (route.empty()) return;
  frame.header.source = rank_;
  frame.route.assign(route.begin() + 1, route.end());
  enqueue(route.front(), std::move(frame));
}

void Router::enqueue(Hop hop, Frame frame) {
  frame.header.hops = static_cast<std::uint16_t>(frame.route.size());
  auto found = links_.find(hop);
  if (found == links_.end() || found->second.ports.empty() || leaving_ ||
      (frame.came_by && unrelayed_.contains(frame.header.group))) {
    return release_window(frame);
  }
  Link& link = found->second;
  if (frame.header.kind != Kind::kData) {
    auto free = std::ranges::find_if(link.ports, [](Port* port) { return !port->blocked(); });
    Port& port = free == link.ports.end() ? *link.ports.front() : **free;
    port.send_control(std::move(frame));
    return touch(port);
  }
  if (link.data.size() <= frame.route.size()) link.data.resize(frame.route.size() + 1);
  auto& queue = link.data[frame.route.size()];
  queue.emplace(frame.header.due, std::move(frame));
  ++link.turn;  // Lanes that are never full take turns to go first.
  for (std::size_t i = 0; i < link.ports.size(); ++i) {
    touch(*link.ports[(link.turn + i) % link.ports.size()]);
  }
}

void Router::flood(const Header& header, Bytes payload) {
  for (auto& port : ports_) {
    if (!port->open || leaving_ || rank_of(port->spec().hop) == rank_) continue;
    port->send_control(make_frame(pool_, header, payload));
    touch(*port);
  }
}

void Router::touch(Port& port) {
  if (!port.awaits_room && !std::exchange(port.dirty, true)) dirty_.push_back(&port);
}

void Router::forget(const Client* client) {
  for (auto& port : ports_) port->forget(client);
  for (auto& [hop, link] : links_) {
    for (auto& queue : link.data) {
      std::erase_if(queue, [&](const auto& item) { return item.second.client == client; });
    }
  }
}

void Router::stop_relaying(std::uint64_t group) {
  unrelayed_.insert(group);
  auto release = [&](Frame& frame) {
    const bool relayed = frame.came_by && frame.header.group == group;
    if (relayed) release_window(frame);
    return relayed;
  };
  for (auto& port : ports_) std::ranges::for_each(port->begun(), release);
  for (auto& [hop, link] : links_) {
    for (auto& queue : link.data) {
      for (auto it = queue.begin(); it != queue.end();)
        it = release(it->second) ? queue.erase(it) : ++it;
    }
  }
}

std::optional<Frame> Router::next_data(Lane& lane) {
  std::multimap<std::uint32_t, Frame>* best = nullptr;
  auto& queues = static_cast<Port&>(lane).link->data;
  for (std::size_t hops = 0; hops < queues.size(); ++hops) {
    auto& queue = queues[hops];
    if (queue.empty() || (hops && entry(lane.lent, hops) >= lane.spec().relay_window)) continue;
    if (!best || queue.begin()->first < best->begin()->first) best = &queue;
  }
  if (!best) return {};
  Frame frame = std::move(best->extract(best->begin()).mapped());
  if (frame.header.hops) entry(lane.lent, frame.header.hops) += frame.header.length;
  if (frame.client) frame.client->frame_picked(frame.token);
  return frame;
}

void Router::written(Frame& frame) {
  release_window(frame);
  if (frame.client) frame.client->frame_written(frame.token, frame.header);
}

void Router::release_window(Frame& frame) {
  auto* port = static_cast<Port*>(std::exchange(frame.came_by, nullptr));
  if (!port || !port->open) return;
  const std::uint32_t hops = frame.header.hops + 1;
  std::size_t& owed = entry(port->owed, hops) += frame.header.length;
  if (owed < port->spec().relay_window / 4) return;
  port->send_control({{.kind = Kind::kRelayed, .stream = hops, .offset = std::exchange(owed, 0)}});
  touch(*port);
}

void Router::arrived(Lane& lane, Frame frame) {
  const Header& header = frame.header;
  require(header.source < size_, "a frame from an unknown rank");
  if (!frame.route.empty()) {
    require(header.kind <= Kind::kRefund, "a route on a frame that takes none");
    Hop next = frame.route.front();
    frame.route.erase(frame.route.begin());
    if (header.kind == Kind::kData) frame.came_by = &lane;
    enqueue(next, std::move(frame));
  } else if (header.kind == Kind::kRelayed) {
    require(header.stream < lane.lent.size() && header.offset <= lane.lent[header.stream],
            "more relayed than was sent");
    lane.lent[header.stream] -= header.offset;
    touch(static_cast<Port&>(lane));
  } else if (header.kind == Kind::kBye) {
    lane.said_bye = true;
  } else {
    listener_.receive(std::move(frame));
  }
}

// Asking the poller first would add a system call to every small exchange. So a lane that has just
// been written to, alone, is read on the chance of an answer.
bool Router::poll() {
  Port* asked = std::exchange(asked_, nullptr);
  if (asked && asked->open && ++guesses_ < kMostGuesses && read(*asked)) return true;
  guesses_ = 0;
  std::array<Poller::Event, 64> room;
  const auto events = poller_.wait(room, {});
  for (const Poller::Event& event : events) {
    auto* port = static_cast<Port*>(event.tag);
    if (!port) {
      waker_.clear();
      continue;
    }
    if (!port->open) continue;
    if (port->ring) {
      port->ring->serve_socket([&](std::uint64_t name, Fd memory) {
        listener_.receive_memory(name, std::move(memory));
      });
    }
    if (event.writable && !std::exchange(port->dirty, true)) dirty_.push_back(port);
    if (event.readable) read(*port);
  }
  return !events.empty();
}

bool Router::serve_rings() {
  bool worked = false;
  for (Port* port : rings_) {
    if (!port->open) continue;
    if (port->ring->readable()) worked |= read(*port);
    if (port->blocked()) touch(*port);
  }
  return worked;
}

bool Router::read(Port& port) {
  Moved moved;
  try {
    moved = port.read();
  } catch (const Malformed& error) {
    lose(port, std::string("it delivered ") + error.what());
    return true;
  }
  if (!port.open) return true;
  if (moved.ended && moved.error && moved.error != ECONNRESET && moved.error != EPIPE) {
    lose(port, std::generic_category().message(moved.error));
  } else if (moved.ended || port.said_bye) {
    shut(port);
    listener_.peer_ended(rank_of(port.spec().hop), port.said_bye);
    // Answering a bye with the end of the stream tells the peer that we have read everything.
    port.pipe().close();
  }
  return moved.bytes || moved.ended;
}

bool Router::flush() {
  bool worked = false;
  std::swap(dirty_, flushing_);
  for (Port* port : flushing_) {
    if (port->open) worked |= port->write();
    port->dirty = false;
    if (port->open && !port->ring && port->blocked() != port->awaits_room) {
      port->awaits_room = port->blocked();
      poller_.change(port->pipe().fd(), port, true, port->awaits_room);
    }
  }
  if (worked) {
    Port* only = flushing_.size() == 1 ? flushing_[0] : nullptr;
    asked_ = only && !only->ring && !only->blocked() ? only : nullptr;
  }
  flushing_.clear();
  return worked || !dirty_.empty();
}

void Router::wake(Rank local_peer) {
  auto found = ring_to_.find(local_peer);
  if (found != ring_to_.end() && found->second->open) found->second->ring->wake_peer();
}

void Router::share(Rank local_peer, std::uint64_t name, std::shared_ptr<Fd> memory) {
  Port& port = *ring_to_.at(local_peer);
  if (port.open) port.ring->share(name, std::move(memory));
}

void Router::set_asleep(bool asleep) {
  if (machine_) machine_->asleep(place_on_machine_).store(asleep, std::memory_order_relaxed);
}

bool Router::has_ring_work() const {
  return std::ranges::any_of(rings_, [](const Port* port) {
    return port->open && (port->ring->readable() || port->blocked());
  });
}

std::map<std::pair<Rank, std::uint32_t>, std::string> Router::tcp_infos() const {
  std::map<std::pair<Rank, std::uint32_t>, std::string> infos;
  for (const auto& port : ports_) {
    if (!port->open || port->ring) continue;
    std::string info = raw_tcp_info(port->pipe().fd());
    if (!info.empty()) infos[{rank_of(port->spec().hop), port->spec().number}] = std::move(info);
  }
  return infos;
}

void Router::check_lanes() {
  for (auto& port : ports_) {
    if (!port->open) continue;
    if (port->ring) {
      port->ring->retry_shares();
    } else if (tcp_silence(port->pipe().fd()) > kLostAfter) {
      lose(*port, "nothing was acknowledged for " + std::to_string(kLostAfter.count()) + " s");
    }
  }
}

// A lost lane's socket stays open, since closing it would tell the peer that we had died.
void Router::lose(Port& port, const std::string& reason) {
  shut(port);
  listener_.lane_lost(rank_of(port.spec().hop), port.spec().number, reason);
}

void Router::drop_lane(Rank peer, std::uint32_t lane) {
  for (auto& port : ports_) {
    if (rank_of(port->spec().hop) == peer && port->spec().number == lane) shut(*port);
  }
}

void Router::shut(Port& port) {
  if (!std::exchange(port.open, false)) return;
  poller_.remove(port.pipe().fd());
  port.abandon();
  Link& link = *port.link;
  std::erase(link.ports, &port);
  if (!link.ports.empty()) return;
  for (auto& queue : std::exchange(link.data, {})) {
    for (auto& [due, frame] : queue) release_window(frame);
  }
}

void Router::say_bye() {
  flood({.kind = Kind::kBye, .source = rank_}, {});
  leaving_ = true;
}

bool Router::drained() const {
  return std::ranges::all_of(ports_, [](auto& port) { return !port->open || port->drained(); });
}

bool Router::connected() const {
  return std::ranges::any_of(
      ports_, [&](auto& port) { return port->open && rank_of(port->spec().hop) != rank_; });
}

void Router::close() {
  links_.clear();
  ring_to_.clear();
  rings_.clear();
  dirty_.clear();
  asked_ = nullptr;
  ports_.clear();
  machine_.reset();
}

}  // namespace allsum
