// The signature check that runs beside every collective of a group on several machines.
//
// It is a small all-reduce over one fixed pattern, so it meets its peers whatever they have
// called. A member that sees another signature stops, and then no member can finish. A small call's
// data may ride along: reduced by its own op, or else laid out in zeros and ORed.
#pragma once

#include <unordered_map>

#include "collectives/program.h"
#include "engine/context.h"

namespace allsum {

struct Pattern {
  struct Step {
    std::vector<Route> sends;    // First the value so far goes to these...
    std::vector<Rank> operands;  // ...then it becomes the fold of these ranks' values.
    bool completes;              // That fold covers every member.
  };
  std::vector<Step> steps;

  static Pattern read(Bytes bytes, Rank size);
};

class ConsistencyCheck final : Client {
 public:
  // Whether a call rides with no program to say so: it is empty, or allsum's own and tiny.
  static bool always_carries(const Call& call, std::size_t members);
  static bool can_carry(const Call& call, std::size_t members, Ride ride);

  ConsistencyCheck(Context& context, const Pattern& pattern, const Call& call, const Header& stamp,
                   std::uint32_t member, std::uint32_t members, Ride ride);
  ConsistencyCheck(const ConsistencyCheck&) = delete;
  ~ConsistencyCheck();

  void receive(Frame frame);
  bool carries_data() const { return ride_ != Ride::kNone; }
  bool mismatched() const { return mismatched_; }
  bool done() const { return step_ == pattern_.steps.size() && unwritten_ == 0 && !mismatched_; }

 private:
  void frame_written(std::uint32_t, const Header&) override { --unwritten_; }

  std::byte* value() const { return message_.get() + sizeof(Signature); }
  std::size_t place_of(bool input, std::uint32_t part) const;
  void send_step();
  void advance();
  std::byte* output_for_value() const;
  std::byte* unlent_value();
  void fold(std::byte* result, bool completes);
  void deliver();

  Context& context_;
  const Pattern& pattern_;
  const Call& call_;
  Signature signature_;  // Merged with those received so far.
  Header stamp_;
  std::uint32_t member_, members_;
  Ride ride_;
  std::size_t bytes_;
  Block message_;            // The signature, then the value so far.
  std::vector<Block> lent_;  // Earlier messages.
  std::vector<const std::byte*> values_;
  std::uint64_t balance_;
  std::unordered_map<Rank, Frame> received_;  // A rank sends to us in one step at most.
  std::size_t step_ = 0, unwritten_ = 0;
  bool mismatched_ = false;
};

}  // namespace allsum
