// How a lane outlives its connection.
//
// Each end keeps what it has written until the other acknowledges it. When the connection ends or
// falls silent the lane is "down": it stays open, and frames wait for it. Python is told, and
// supplies a replacement: a redialled socket, or a tunnel through other lanes. The streams go on
// where they stopped, so order, credit and windows are not disturbed. A silent connection is used
// until it is replaced, and may come back by itself. A lane that stays down too long is lost.
#include <algorithm>
#include <sstream>
#include <system_error>

#include "transport/resume/resumed_connection.h"
#include "transport/resume/tunnel.h"
#include "transport/router.h"

namespace allsum {
namespace {

using Trouble = Resumption::Trouble;

// An acknowledgement goes with other frames once this much is owed. It goes alone only after a
// share of the larger amounts: it costs system calls, and if the sender is killed just after its
// last call, anything that reaches it makes its kernel discard the data that is still unsent.
constexpr std::size_t kAckWithData = 16 << 10;
constexpr std::size_t kAckAtCheck = 64 << 10, kAckWhenIdle = 1 << 10;
constexpr std::size_t kOwedByAll = 8 << 20, kLeastAckAlone = 64 << 10, kMostAckAlone = 2 << 20;

// A lane is fast if its batches are this long. Less than this is copied sooner than acknowledged.
constexpr std::size_t kFastBatchBytes = 1 << 20, kLeastAwaited = 256 << 10;
constexpr std::size_t kCopiedPerMicrosecond = 8 << 10;

constexpr double kDownAfterS = 3, kDownAfterTrips = 4;

bool broken_on_the_way(int error) {
  return error == ETIMEDOUT || error == ECONNABORTED || error == ECONNREFUSED ||
         error == EHOSTUNREACH || error == EHOSTDOWN || error == ENETUNREACH || error == ENETDOWN ||
         error == ENETRESET;
}

ConnectionCounters counters_of(const Lane& lane) {
  return lane.connection->counters().value_or(ConnectionCounters{});
}

bool is_fast(const Lane& lane) {
  return lane.resumption.enabled && lane.spec.batch_bytes >= kFastBatchBytes;
}

bool has_direct_lane(const std::map<std::pair<Rank, std::uint32_t>, Lane*>& lanes, Rank peer) {
  return std::any_of(lanes.lower_bound({peer, 0}), lanes.lower_bound({peer + 1, 0}),
                     [](const auto& entry) {
                       const Resumption& state = entry.second->resumption;
                       return state.enabled && state.direct();
                     });
}

// All that the peer may lack: the log, and the part of a frame that has been written.
std::vector<std::byte> unacknowledged_bytes(Lane& lane) {
  const SendLog& log = lane.resumption.log;
  std::vector<std::byte> bytes;
  log.copy_to(bytes);
  for (const Frame& frame : lane.writer.batch()) {
    const Bytes header = std::as_bytes(std::span(&frame.header, 1));
    for (Bytes part : {header, std::as_bytes(std::span(frame.route)), frame.bytes()}) {
      const std::uint64_t missing = lane.writer.position() - log.begin() - bytes.size();
      part = part.first(std::min<std::uint64_t>(part.size(), missing));
      bytes.insert(bytes.end(), part.begin(), part.end());
    }
  }
  return bytes;
}

}  // namespace

void Router::enable_resuming(Duration link_timeout, Fd healer) {
  link_timeout_ = link_timeout;
  healer_ = std::move(healer);
  for (auto& lane : lanes_) {
    if (lane->connection.traits().in_memory || lane->peer() == rank_) continue;
    lane->resumption.enabled = true;
    resumable_[{lane->peer(), lane->spec.number}] = lane.get();
  }
  const std::size_t share = kOwedByAll / std::max<std::size_t>(resumable_.size(), 1);
  ack_alone_bytes_ = std::clamp(share, kLeastAckAlone, kMostAckAlone);
}

void Router::wake_healer() {
  char any = 0;
  const iovec part{&any, 1};
  if (healer_) socket_write(healer_.get(), {&part, 1});
}

Lane* Router::resumable(Rank peer, std::uint32_t number) const {
  auto found = resumable_.find({peer, number});
  return found != resumable_.end() && found->second->resumption.enabled ? found->second : nullptr;
}

void Router::release(const Client* client) {
  for (auto& [key, lane] : resumable_) lane->resumption.log.copy_loans(client);
}

void Router::acknowledge_fast_lanes() {
  for (auto& [key, lane] : resumable_) {
    const bool owes = lane->received - lane->resumption.reported >= kLeastAwaited;
    if (owes && is_fast(*lane)) send_control(*lane, take_ack(*lane));
  }
}

Duration Router::time_to_copy_loans() const {
  std::size_t bytes = 0;
  for (auto& [key, lane] : resumable_) {
    const std::size_t lent = lane->resumption.log.lent_bytes();
    if (lent >= kLeastAwaited && is_fast(*lane)) bytes += lent;
  }
  return std::chrono::microseconds(bytes / kCopiedPerMicrosecond);
}

Frame Router::take_ack(Lane& lane) {
  return {{.kind = Kind::kAck, .offset = lane.resumption.reported = lane.received}};
}

bool Router::ack_should_join(const Lane& lane) const {
  const Resumption& state = lane.resumption;
  return state.enabled && lane.received - state.reported >= kAckWithData;
}

void Router::note_input(Lane& lane) {
  Resumption& state = lane.resumption;
  if (!state.enabled) return;
  if (state.down_since) mark_up_if_proved(lane);
  if (lane.received - state.reported >= ack_alone_bytes_) send_control(lane, take_ack(lane));
}

// A new connection has proved itself once it has carried the backlog. A handshake says too little:
// some paths pass only short packets.
void Router::mark_up_if_proved(Lane& lane) {
  Resumption& state = lane.resumption;
  const bool heard = lane.received >= state.heard_from;
  if (!heard || state.trouble == Trouble::kEnded) return;
  state.former.reset();
  if (lane.confirmed < state.backlog_end) return;
  state.trouble = Trouble::kNone;
  state.down_since.reset();
  schedule(lane);  // It may have left data to a twin that has since gone down.
  wake_healer();
}

void Router::mark_down(Lane& lane, Trouble trouble, const std::string& reason) {
  Resumption& state = lane.resumption;
  if (!state.down_since) {
    state.down_since = Clock::now();
    state.reason = reason;
  }
  state.trouble = trouble;
  for (Lane* twin : lane.queue.lanes) schedule(*twin);
  wake_healer();
}

bool Router::interrupt_lane(Lane& lane, int error) {
  Resumption& state = lane.resumption;
  if (!state.enabled || lane.said_bye) return false;
  if (!closed_by_peer(error) && !broken_on_the_way(error)) return false;
  state.messages_at_risk |= !lane.delivered(lane.writer.messages_end()).value_or(true);
  swap_connection(lane, no_connection(counters_of(lane)));
  mark_down(lane, Trouble::kEnded,
            closed_by_peer(error) ? "its connection was reset or closed"
                                  : std::generic_category().message(error));
  if (closed_by_peer(error) && !departed_.contains(lane.peer())) listener_.lane_interrupted(lane);
  return true;
}

bool Router::resume(Rank peer, std::uint32_t number, std::uint64_t generation,
                    Resumption::Replacement next) {
  Lane* lane = resumable(peer, number);
  if (!lane || generation <= lane->resumption.generation) return false;
  lane->resumption.generation = generation;
  lane->resumption.next = std::move(next);
  return true;
}

void Router::switch_connection(Lane& lane) {
  Resumption& state = lane.resumption;
  Resumption::Replacement next = std::exchange(state.next, {});
  const ConnectionCounters before = counters_of(lane);
  // The positions are exact only once no thread can be using the old connection.
  auto former = swap_connection(lane, no_connection(before));
  if (!state.former && !former->traits.in_memory) state.former = std::move(former);
  state.tunnel = nullptr;
  state.messages_at_risk = false;
  state.heard_from = lane.received + 1;
  state.backlog_end = lane.writer.position();
  mark_down(lane, Trouble::kEnded, "its connection was replaced");
  swap_connection(lane, resume_on(std::move(next.connection), state.log.begin(),
                                  unacknowledged_bytes(lane), lane.received, before));
  state.tunnel = next.tunnel;
  state.trouble = Trouble::kNone;
  send_control(lane, {{.kind = Kind::kPing, .offset = state.backlog_end}});
}

Resumption::Replacement Router::make_tunnel(Tunnel::Spec spec, bool answered) {
  auto sender = [this](const Route& route, Frame frame) { send(route, std::move(frame)); };
  auto tunnel = std::make_unique<Tunnel>(std::move(spec), pool_, sender, answered);
  Tunnel* same = tunnel.get();
  return {std::move(tunnel), same};
}

void Router::open_tunnel(const Tunnel::Spec& spec, const Route& back) {
  const Rank peer = rank_of(spec.route.back());
  if (!resume(peer, spec.lane, spec.generation, make_tunnel(spec, false))) return;
  Writer out;
  out.numbers(back).word(spec.window);
  const Header header{.kind = Kind::kOpenTunnel, .stream = spec.lane, .group = spec.generation};
  send(spec.route, make_frame(pool_, header, out.bytes()));
}

void Router::receive_for_tunnel(Frame frame) {
  const Header& header = frame.header;
  if (header.kind == Kind::kOpenTunnel) {
    Reader in(frame.bytes());
    Tunnel::Spec spec{header.stream, header.group, in.numbers(Hop{size_} << 8), in.word()};
    require(!spec.route.empty() && spec.route.size() <= kMaxHops, "a tunnel with no way back");
    resume(header.source, header.stream, header.group, make_tunnel(std::move(spec), true));
    return;
  }
  Lane* lane = resumable(header.source, header.stream);
  if (!lane || lane->resumption.generation != header.group) return;
  Resumption& state = lane->resumption;
  Tunnel* tunnel = state.next.connection ? state.next.tunnel : state.tunnel;
  if (tunnel) tunnel->receive(std::move(frame));
}

void Router::switch_connections() {
  for (auto& [key, lane] : resumable_) {
    if (lane->resumption.next.connection) switch_connection(*lane);
  }
}

void Router::tick(Time now) {
  switch_connections();
  for (auto& [key, lane] : resumable_) {
    Resumption& state = lane->resumption;
    if (state.tunnel || state.trouble != Trouble::kNone) abandon_if_departed(*lane);
    if (std::exchange(state.hang_up, false))
      lane->connection.exchange(no_connection(counters_of(*lane)));
  }
  if (now < next_health_check_) return;
  next_health_check_ = now + std::chrono::milliseconds(500);
  for (auto& lane : lanes_) {
    if (lane->resumption.enabled) {
      check_resumable(*lane, now);
    } else if (lane->open) {
      if (auto reason = lane->connection->check_health()) lose(*lane, *reason);
    }
  }
}

void Router::check_resumable(Lane& lane, Time now) {
  Resumption& state = lane.resumption;
  const ConnectionCounters counters = counters_of(lane);
  const bool silent = counters.silent_s > kDownAfterS + kDownAfterTrips * counters.round_trip_s;
  if (silent && state.trouble == Trouble::kNone) {
    mark_down(lane, Trouble::kSilent, "nothing was acknowledged");
  } else if (!silent && state.trouble == Trouble::kSilent) {
    state.trouble = Trouble::kNone;
    mark_up_if_proved(lane);
  }
  // While another lane to the peer works, it is not cut off. It is stopped, or its healer is busy.
  if (state.down_since && has_direct_lane(resumable_, lane.peer())) state.down_since = now;
  const bool catching_up = state.trouble == Trouble::kNone && lane.received >= state.heard_from;
  if (state.down_since && !catching_up && now - *state.down_since > link_timeout_) {
    std::ostringstream reason;
    reason << state.reason << ", and neither it nor another route worked for "
           << std::chrono::duration<double>(link_timeout_).count() << " s (ALLSUM_LINK_TIMEOUT)";
    return lose(lane, reason.str());
  }
  const bool idle = std::exchange(state.last_received, lane.received) == lane.received;
  const bool owes = lane.received - state.reported >= (idle ? kAckWhenIdle : kAckAtCheck);
  // A tunnel has no kernel to answer for it, so it must never be quiet.
  if ((owes || state.tunnel) && lane.writer.drained()) send_control(lane, take_ack(lane));
}

bool Router::stop_resuming(Rank peer) {
  bool messages_at_risk = false;
  for (auto& [key, lane] : resumable_) {
    if (key.first != peer || !lane->resumption.enabled) continue;
    messages_at_risk |= lane->resumption.messages_at_risk;
    if (!lane->resumption.direct()) shut(*lane);
    end_resuming(*lane);
  }
  wake_healer();
  return messages_at_risk;
}

bool Router::reaches(Rank peer) const {
  const auto connected = [](const Lane* lane) {
    return lane->open && lane->resumption.trouble != Trouble::kEnded;
  };
  return std::ranges::any_of(lanes_, [&](const auto& lane) {
    if (lane->peer() != peer || !connected(lane.get())) return false;
    const Tunnel* tunnel = lane->resumption.tunnel;
    if (!tunnel) return true;
    const auto carriers = queues_.find(tunnel->first_hop());
    return carriers != queues_.end() && std::ranges::any_of(carriers->second.lanes, connected);
  });
}

void Router::end_resuming(Lane& lane) {
  Resumption& state = lane.resumption;
  if (!std::exchange(state.enabled, false)) return;
  if (!state.direct()) wake_healer();
  state.log.clear();
  state.trouble = Trouble::kNone;
  state.down_since.reset();
  state.tunnel = nullptr;
  state.next = {};
  state.former.reset();
}

}  // namespace allsum
