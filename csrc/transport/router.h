// All of a rank's lanes: queues frames, writes the most urgent first, and relays for others.
//
// A link is the set of lanes that one hop may use. Whichever has room takes the next frame, so
// parallel cables fill in proportion to their speed.
//
// Relayed data needs room in a window, one for each count of hops still to go. A frame waits only
// for frames nearer to their ends, and the last rank always takes a frame, so no cycle of waits
// can form. Not thread-safe: the engine's lock guards it.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "transport/lane.h"
#include "transport/shm/shm_connection.h"

namespace allsum {

class Router : Lane::Handler {
 public:
  class Listener {
   public:
    virtual Placement place(const Header& header) = 0;
    virtual void receive(Frame frame) = 0;  // May throw Malformed.
    virtual void receive_memory(std::uint64_t name, Fd memory) = 0;
    virtual void peer_ended(Rank peer, bool said_bye) = 0;
    virtual void lane_lost(Rank peer, std::uint32_t lane, const std::string& reason) = 0;

   protected:
    ~Listener() = default;
  };

  Router(Rank rank, Rank size, Pool& pool, Listener& listener);

  // Set-up. `self` and `peer` count the ranks of this machine.
  void join_machine(const Fd& memory, std::size_t ranks, std::size_t self);
  void add_ring(const Lane::Spec& spec, Fd socket, std::size_t peer);
  void add_socket(const Lane::Spec& spec, Fd socket);

  // These only queue. A frame with no way forward is dropped: a fault is already on its way.
  void send(const Route& route, Frame frame);
  void flood(const Header& header, Bytes payload);  // On every lane, so it precedes our death.
  void forget(const Client* client);

  // A failed group's data may be bound for a stopped rank, and would hold relay windows for ever.
  void stop_relaying(std::uint64_t group);

  void wake(Rank local_peer);
  void share(Rank local_peer, std::uint64_t name, std::shared_ptr<Fd> memory);

  // Each returns whether anything happened.
  bool poll();
  bool serve_rings();
  bool flush();

  Poller& poller() { return poller_; }
  void interrupt() { waker_.wake(); }  // Makes the poller readable.
  void set_asleep(bool asleep);        // While set, local peers wake us through the poller.
  // Work that the poller will not report: frames to write, and rings to read or to try again.
  bool has_unwritten() const { return !dirty_.empty(); }
  bool has_ring_work() const;

  // By peer and lane, for those that are open TCP connections.
  std::map<std::pair<Rank, std::uint32_t>, std::string> tcp_infos() const;

  void check_lanes();  // Call about once a second.
  void drop_lane(Rank peer, std::uint32_t lane);

  // Closing in order: say bye, serve until everything is read at the other end, close.
  void say_bye();
  bool drained() const;
  bool connected() const;
  void close();

 private:
  struct Link;
  struct Port : Lane {
    using Lane::Lane;
    Link* link = nullptr;
    ShmConnection* ring = nullptr;
    bool open = true;
    bool dirty = false;
    bool awaits_room = false;  // The poller reports when it is writable.
  };
  struct Link {
    std::vector<Port*> ports;
    std::vector<std::multimap<std::uint32_t, Frame>> data;  // By hops to go, then by `due`.
    std::size_t turn = 0;
  };

  Placement place(const Header& header) override { return listener_.place(header); }
  void arrived(Lane& lane, Frame frame) override;
  std::optional<Frame> next_data(Lane& lane) override;
  void written(Frame& frame) override;

  Port& add(const Lane::Spec& spec, std::unique_ptr<Connection> pipe);
  void enqueue(Hop hop, Frame frame);
  void release_window(Frame& frame);
  void touch(Port& port);
  bool read(Port& port);
  void lose(Port& port, const std::string& reason);
  void shut(Port& port);

  Rank rank_, size_;
  Pool& pool_;
  Listener& listener_;
  Poller poller_;
  Waker waker_;
  std::optional<MachineMemory> machine_;
  std::size_t place_on_machine_ = 0;
  bool leaving_ = false;
  std::vector<std::unique_ptr<Port>> ports_;
  std::vector<Port*> rings_, dirty_, flushing_;
  Port* asked_ = nullptr;  // See `poll`.
  int guesses_ = 0;
  std::unordered_map<Rank, Port*> ring_to_;
  std::unordered_map<Hop, Link> links_;
  std::unordered_set<std::uint64_t> unrelayed_;
};

}  // namespace allsum
