// What this rank knows of the health of the whole job, and the floods that spread it.
//
// News of a fault is passed on once by everyone, over every lane. So whoever learns that a rank
// has ended has already heard what that rank knew, and blames the first fault, not its victims.
#pragma once

#include <map>
#include <tuple>

#include "engine/context.h"
#include "faults/blame.h"

namespace allsum {

using LaneId = std::tuple<Rank, Rank, std::uint32_t>;  // The lower rank, the higher, the number.

// A rank may end right after a call whose last bytes are still on their way to us.
inline constexpr Duration kGrace = std::chrono::milliseconds(500);

class FailureDetector {
 public:
  class Listener {
   public:
    virtual void job_fault(const Fault& fault) = 0;
    virtual void group_fault(std::uint64_t group, const Fault& fault) = 0;
    virtual Status status() const = 0;

   protected:
    ~Listener() = default;
  };

  FailureDetector(Context& context, Listener& listener);

  bool relaying = false;  // Some ranks can reach each other only through others.

  void receive(const Frame& frame);
  void tick(Time now);

  void report_death(Rank rank);
  void report_lost(LaneId lane, const std::string& reason);
  void report_failure(std::uint64_t group, const Fault& fault);
  void report_closing(const std::set<std::uint64_t>& groups);  // Those that it has left.
  void note_closed(Rank rank);
  void propose(std::uint64_t recovery, Bytes proposal);

  // Asks all ranks what they are waiting for.
  void inquire();
  bool answered(Time since) const;
  Fault blame(const GroupStatus& waiter, std::span<const Rank> relays, Time since);

  const std::vector<Rank>& dead() const { return dead_; }  // In the order heard.
  // Ranks that ended while this process was suspended: they may have gone on without it first.
  const std::set<Rank>& unwitnessed() const { return unwitnessed_; }
  const std::set<Rank>& closing() const { return closing_; }
  const std::map<LaneId, Fault>& lost() const { return lost_; }
  bool gone(Rank rank) const;                                 // Dead or closing.
  bool closed_without(Rank rank, std::uint64_t group) const;  // It will never say that it left.
  const Fault* failure_of(std::uint64_t group) const;
  std::map<Rank, std::string> proposals(std::uint64_t recovery) const;

  std::uint64_t version() const { return version_; }  // Grows with all of the above.

 private:
  struct Answer {
    std::uint64_t serial = 0;
    Time heard;
    Status status;
  };

  void announce(Header header, Bytes payload = {});
  void pass_on(const Frame& frame);
  void note_news();
  void note_end(Rank rank);
  bool just_resumed(Time now);

  Context& context_;
  Listener& listener_;
  std::uint64_t serial_ = 0, version_ = 0;
  std::vector<Rank> dead_;
  std::set<Rank> closing_, unwitnessed_;
  Time last_tick_ = Clock::now(), drowsy_until_;
  std::map<Rank, std::set<std::uint64_t>> groups_left_;
  std::deque<std::pair<Time, std::uint64_t>> cooling_;  // Failed groups whose data we still relay.
  std::map<LaneId, Fault> lost_;
  std::map<std::uint64_t, Fault> failures_;
  std::map<std::pair<std::uint64_t, Rank>, std::pair<std::uint64_t, std::string>> proposals_;
  std::vector<std::uint64_t> queries_;  // The newest serial number from each rank.
  std::vector<Answer> answers_;
  bool must_ask_ = false, must_answer_ = false;  // Many at once cost one flood, at the next tick.
};

}  // namespace allsum
