// What this rank knows of the health of the whole job, and the floods that spread it.
//
// News of a fault is passed on once by everyone, over every lane. So whoever learns that a rank
// has ended has already heard what that rank knew, and blames the first fault, not its victims.
#pragma once

#include <map>
#include <tuple>

#include "engine/blame.h"
#include "engine/context.h"

namespace allsum {

using LaneId = std::tuple<Rank, Rank, std::uint32_t>;  // The lower rank, the higher, the number.

class Watch {
 public:
  class Listener {
   public:
    virtual void job_fault(const Fault& fault) = 0;
    virtual void group_fault(std::uint64_t group, const Fault& fault) = 0;
    virtual Status status() const = 0;

   protected:
    ~Listener() = default;
  };

  Watch(Context& context, Listener& listener);

  bool relaying = false;  // Some ranks can reach each other only through others.

  void receive(const Frame& frame);
  void tick();

  void report_death(Rank rank);
  void report_lost(LaneId lane, const std::string& reason);
  void report_failure(std::uint64_t group, const Fault& fault);
  void report_closing();
  void note_closed(Rank rank);
  void propose(std::uint64_t recovery, Bytes proposal);

  // Asks all ranks what they are waiting for.
  void inquire();
  bool answered(Time since) const;
  Fault blame(const GroupStatus& waiter, std::span<const Rank> relays, Time since);

  const std::vector<Rank>& dead() const { return dead_; }  // In the order heard.
  const std::set<Rank>& closing() const { return closing_; }
  const std::map<LaneId, Fault>& lost() const { return lost_; }
  bool gone(Rank rank) const;  // Dead or closing.
  const Fault* failure_of(std::uint64_t group) const;
  std::map<Rank, std::string> proposals(std::uint64_t recovery) const;
  std::size_t fault_count() const { return dead_.size() + lost_.size() + failures_.size(); }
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

  Context& context_;
  Listener& listener_;
  std::uint64_t serial_ = 0, version_ = 0;
  std::vector<Rank> dead_;
  std::set<Rank> closing_;
  std::map<LaneId, Fault> lost_;
  std::map<std::uint64_t, Fault> failures_;
  std::map<std::pair<std::uint64_t, Rank>, std::pair<std::uint64_t, std::string>> proposals_;
  std::vector<std::uint64_t> queries_;  // The newest serial number from each rank.
  std::vector<Answer> answers_;
  bool must_ask_ = false, must_answer_ = false;  // Many at once cost one flood, at the next tick.
};

}  // namespace allsum
