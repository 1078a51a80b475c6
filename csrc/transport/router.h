// All of a rank's lanes. It queues frames, writes the most urgent first, and relays for others
// (router.cpp); it polls the lanes and notices when they end (router_io.cpp); it resumes them on
// new connections (router_resume.cpp); and it closes them (router_closing.cpp).
//
// Relayed data needs room in a window, one for each count of hops still to go. A frame waits only
// for frames nearer to their ends, and the last rank always takes a frame, so no cycle of waits
// can form. Not thread-safe: the engine's lock guards it.
#pragma once

#include <set>
#include <unordered_map>
#include <unordered_set>

#include "transport/lane.h"
#include "transport/resume/tunnel.h"

namespace allsum {

class Lending;

class Router : FrameHandler {
 public:
  class Listener {
   public:
    virtual Placement place(const Header& header) = 0;
    virtual void receive(Frame frame) = 0;  // May throw Malformed.
    virtual void receive_memory(std::uint64_t name, Fd memory) = 0;
    virtual void lane_ended(const Lane& lane) = 0;        // The stream was closed or reset.
    virtual void lane_interrupted(const Lane& lane) = 0;  // Likewise, but the lane may resume.
    // The peer has left, and this lane may not have delivered all that it sent.
    virtual void lane_abandoned(const Lane& lane) = 0;
    virtual void lane_lost(LaneId lane, const std::string& reason) = 0;

   protected:
    ~Listener() = default;
  };

  Router(Rank rank, Rank size, Pool& pool, Listener& listener);

  void add_lane(const LaneSpec& spec, std::unique_ptr<Connection> connection);

  // These only queue. A frame with no way forward is dropped: its fault is already being reported.
  void send(const Route& route, Frame frame);
  void send_on_all_lanes(const Header& header, Bytes payload);
  // Never throws, since destructors call it. If it runs out of memory, the next flush throws.
  void forget(const Client* client);
  void release(const Client* client);  // Copies what it lent that may yet have to be resent.
  // On a fast lane an acknowledgement comes sooner than that copy is made. So a call that has all
  // its data calls the first of these, and may wait for as long as the second says.
  void acknowledge_fast_lanes();
  Duration time_to_copy_loans() const;

  // A failed group's data may be bound for a stopped rank, and would hold relay windows for ever.
  void stop_relaying(std::uint64_t group);

  bool is_local(Rank peer) const { return local_.contains(peer); }  // It shares our memory.
  void wake(Rank local_peer);
  void share(Rank local_peer, std::uint64_t name, std::shared_ptr<Fd> memory);

  // Each returns whether anything happened.
  bool poll();           // Serves the lanes that the poller reports.
  bool poll_buffered();  // Serves those that it cannot report, without a system call.
  bool flush();

  Poller& poller() { return poller_; }
  void interrupt() { waker_.wake(); }  // Makes the poller readable.
  void set_asleep(bool asleep);        // While set, all input makes the poller readable.
  // Work that the poller will not report.
  bool has_unwritten() const { return !scheduled_.empty(); }
  bool has_buffered_work() const;

  // By peer and lane number, for the lanes to other machines. A closed one keeps its totals.
  std::map<std::pair<Rank, std::uint32_t>, ConnectionCounters> counters() const;

  void tick(Time now);
  void drop_lane(LaneId id);  // If it is one of ours.

  // Call it once all lanes are added. A byte is written to `healer` when a lane's state changes.
  void enable_resuming(Duration link_timeout, Fd healer);
  bool resumes() const { return bool(healer_); }
  void wake_healer();
  Lane* resumable(Rank peer, std::uint32_t number) const;  // Null if it cannot resume.
  // By peer and number. Those that have closed since are still listed.
  const auto& resumable_lanes() const { return resumable_; }
  // Returns false if the lane is closed, or has a connection that is as new. It takes effect at the
  // next `switch_connections` or `tick`, neither of which may be called from a frame's handler.
  bool resume(Rank peer, std::uint32_t number, std::uint64_t generation,
              Resumption::Replacement next);
  void open_tunnel(const Tunnel::Spec& spec, const Route& back);  // Likewise, at both ends.
  void switch_connections();
  bool stop_resuming(Rank dead);  // Returns whether it may lack messages that we sent.
  bool reaches(Rank peer) const;  // By a connection, or a tunnel whose first hop has one.

  // The peers that may still lack messages, or with `all_bytes` anything, that we sent them.
  std::set<Rank> undelivered(bool all_bytes);

  void discard_input();  // After an exception, which may have left a frame half read.

  // To close in order: say bye, keep polling until the peers have read everything, then close.
  void say_bye();
  bool leaving() const { return leaving_; }
  bool drained() const;
  bool connected() const;
  void close();

 private:
  friend Lending;

  Placement place(const Header& header) override { return listener_.place(header); }
  void arrived(Lane& lane, Frame frame) override;
  std::optional<Frame> next_data(Lane& lane) override;
  void written(Lane& lane, Frame& frame) override;

  void enqueue(Hop hop, Frame frame);
  void send_control(Lane& lane, Frame frame);
  bool try_forget(Lane& lane, const Client* client);
  void release_window(Frame& frame);
  void schedule(Lane& lane);
  bool read(Lane& lane);
  bool write(Lane& lane);
  Poller& poller_of(const Lane& lane);
  // Puts another connection under an open lane, and returns the old one. The lane's `received` and
  // its writer's position are then exact.
  std::unique_ptr<Connection> swap_connection(Lane& lane, std::unique_ptr<Connection> next);
  void lose(Lane& lane, const std::string& reason);
  void shut(Lane& lane);

  Frame take_ack(Lane& lane);
  bool ack_should_join(const Lane& lane) const;
  void note_input(Lane& lane);
  bool interrupt_lane(Lane& lane, int error);  // Returns false if the lane must end instead.
  void mark_down(Lane& lane, Resumption::Trouble trouble, const std::string& reason);
  void mark_up_if_proved(Lane& lane);
  void check_resumable(Lane& lane, Time now);
  void switch_connection(Lane& lane);
  Resumption::Replacement make_tunnel(Tunnel::Spec spec, bool answered);
  void receive_for_tunnel(Frame frame);
  void end_resuming(Lane& lane);
  void abandon_if_departed(Lane& lane);

  Rank rank_, size_;
  Pool& pool_;
  Listener& listener_;
  Poller poller_;
  Waker waker_;
  Lending* lending_ = nullptr;  // Null if the rank has no I/O threads to lend lanes to.
  bool leaving_ = false, out_of_memory_ = false;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<Lane*> buffered_, scheduled_, flushing_;
  Lane* expected_ = nullptr;  // See `poll`.
  int guesses_ = 0;
  std::unordered_map<Rank, Lane*> local_;
  std::unordered_map<Hop, HopQueue> queues_;
  std::unordered_set<std::uint64_t> unrelayed_;
  Time next_health_check_;

  std::map<std::pair<Rank, std::uint32_t>, Lane*> resumable_;
  std::map<Rank, bool> departed_;  // They have said bye, and whether they had delivered all.
  Duration link_timeout_{};
  std::size_t ack_alone_bytes_ = 0;
  Fd healer_;
};

}  // namespace allsum
