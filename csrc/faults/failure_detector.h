// What this rank knows of the health of the whole job, and the announcements that spread it.
//
// There are no heartbeat messages. `Router::read` notices that a connection has ended, and
// `Router::tick` that a lane has been silent for too long. Both are reported here.
//
// Every rank forwards the announcement of a fault once, on all its lanes. Lanes keep order, so
// whoever learns that a rank has ended has already heard what that rank knew, and blames the first
// fault and not the ranks that gave up after it.
//
// Only a rank's own word, or a rank on its machine, proves that it is gone. A network connection
// that ends makes the peer a suspect: firewalls reset connections between live hosts. If the peer
// answers over another route, it is cleared. It is given up, without proof, if it does not, and its
// port does not answer a redial either. Where lanes cannot resume there is no redial, and a lane
// whose peer answers is lost.
#pragma once

#include "engine/context.h"
#include "faults/blame.h"

namespace allsum {

// A rank may end right after a call whose last bytes are still on their way to us. A suspect has
// the same time to answer.
inline constexpr Duration kGrace = std::chrono::milliseconds(500);

class FailureDetector {
 public:
  class Listener {
   public:
    virtual void job_fault(const Fault& fault, Time noticed) = 0;
    virtual void group_fault(std::uint64_t group, const Fault& fault) = 0;
    // Of the groups in which this rank waits, and of those in `asked`.
    virtual Status status(const std::set<std::uint64_t>& asked) const = 0;

   protected:
    ~Listener() = default;
  };

  FailureDetector(Context& context, Listener& listener);

  bool relaying = false;  // Some ranks can reach each other only through others.

  void receive(const Frame& frame);
  void tick(Time now);

  void report_ended(const Lane& lane);
  // The outcome of redialling a lane that has ended. If the peer's port did not answer, the peer
  // has `patience`, from the lane's end, to be heard in some other way.
  void report_unanswered(LaneId lane, Duration patience);
  void report_reconnected(Rank peer);
  void report_lost(LaneId lane, const std::string& reason);
  void report_death(const Fault& fault, bool certain);  // Of the one rank in `fault.ranks`.
  void report_failure(std::uint64_t group, const Fault& fault);
  void report_closing(Rank rank);
  void propose(std::uint64_t recovery, Bytes proposal);

  // Each rank tells the job which of its lanes do not work on their own paths.
  void report_lanes_down(std::set<LaneId> lanes);
  std::set<LaneId> lanes_down() const;
  bool suspects(Rank rank) const { return std::ranges::count(suspects_, rank, &Suspect::rank); }

  // A closing rank says how many kLeft frames it has sent us, since they may still be on their way.
  void count_departure(const Header& left);
  bool has_left_all_groups(Rank rank) const;

  // Finding out what the other ranks are waiting for (status_reports.cpp).
  void inquire() { must_ask_ = must_report_ = true; }
  bool awaits_answers(Time since, Time now);  // False once all are in, or the rest are overdue.
  Fault blame(const GroupStatus& waiter, std::span<const Rank> relays, Time since);

  const std::vector<Fault>& deaths() const { return deaths_; }            // In the order heard.
  const std::set<Rank>& presumed_dead() const { return presumed_dead_; }  // With or without proof.
  const std::set<Rank>& closing() const { return closing_; }
  const std::set<Rank>& proved_gone() const { return proved_; }
  const std::map<LaneId, Fault>& lost() const { return lost_; }
  bool gone(Rank rank) const { return presumed_dead_.contains(rank) || closing_.contains(rank); }
  const Fault* failure_of(std::uint64_t group) const;
  std::map<Rank, std::string> proposals(std::uint64_t recovery) const;

  std::uint64_t version() const { return version_; }  // Grows with all of the above.

 private:
  struct Suspect {
    Rank rank, accuser;
    Time since, deadline;
  };
  struct EndedLane {
    Rank peer;
    Time since;
    bool answered = false;  // The peer has since been heard by another route.
  };
  struct Proposal {
    std::uint64_t serial = 0;
    std::string text;
  };
  struct Peer {
    std::uint64_t query_serial = 0, status_serial = 0;  // The newest from it.
    std::uint64_t lanes_serial = 0;
    std::uint32_t answers = 0;  // How often it has said that it is alive.
    std::set<LaneId> lanes_down;
    Time status_heard;
    Status status;
    std::string partial_status;
    std::uint64_t groups_left = 0, groups_to_leave = UINT64_MAX;
    std::map<std::uint64_t, Proposal> proposals;  // The newest, by recovery.
  };

  void announce(Header header, Bytes payload = {});
  bool forward_if_new(const Frame& frame, std::uint64_t& newest);
  bool must_forward() const;
  void note_change();
  void suspect(Rank rank, LaneId lane);
  void suspect_again();
  bool may_have_left_unheard(Rank peer) const;
  void receive_suspicion(const Header& header);
  void clear_suspect(Rank rank, std::uint32_t answers);
  void give_up_suspects(Time due_by);
  void give_up(Rank suspect);
  void receive_lanes_down(const Frame& frame);
  bool accept_proof(Rank rank);
  bool just_resumed(Time now);
  LaneId read_lane(const Header& header) const;

  void receive_status(const Frame& frame);
  void send_reports();
  std::set<std::uint64_t> groups_awaiting_us() const;
  const WaitGraph& wait_graph(Time since);

  Context& context_;
  Listener& listener_;
  std::uint64_t serial_ = 0, version_ = 0;
  std::vector<Peer> peers_;  // By rank, this one included.
  std::vector<Fault> deaths_;
  std::set<Rank> presumed_dead_, closing_, proved_;
  std::vector<Suspect> suspects_;      // The oldest first.
  std::map<LaneId, EndedLane> ended_;  // Our own lanes that ended with no proof.
  std::map<LaneId, Fault> lost_;
  std::map<std::uint64_t, Fault> failures_;
  std::deque<std::pair<Time, std::uint64_t>> still_relayed_;  // Failed groups, and until when.
  std::deque<Time> recent_ticks_;                             // The oldest first.
  Time resumed_until_;

  bool must_ask_ = false, must_report_ = false;  // At the next tick, once for all who asked.
  bool heard_status_ = false;                    // Since the last tick.
  std::set<std::uint64_t> reported_;             // The groups in our last status.
  std::map<Time, WaitGraph> wait_graphs_;        // Kept for one tick, by `since`.
};

}  // namespace allsum
