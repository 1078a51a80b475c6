// A board's call with no staging, for when every member's input lies in its heap.
//
// Each member lends its input, and visits the others'. For a whole sum it adds up one share of all
// inputs, and writes that into every array that is to hold it. Otherwise it only reads what it
// needs. A lender's call ends when all visits have.
//
// A call that fails cannot wait for a visitor, who may be stopped. So the lender marks its loan as
// withdrawn. A visitor that sees this mark, before or after its work, never reports that work. If
// one may still be writing, the lender also takes the pages back.
#pragma once

#include "collectives/shm/control_block.h"
#include "engine/context.h"

namespace allsum {

class ZeroCopy {
 public:
  ZeroCopy(Context& context, std::span<ControlBlock> seats, std::span<const Rank> ranks,
           std::uint32_t member);

  Loan offer(const Call& call);  // Unless it is refused, the call must live until `end`.
  Progress advance();            // Only if nobody has refused. Throws std::system_error.
  void end();                    // The call is done, or is to be staged after all.
  void withdraw();               // Does nothing after `end`.

 private:
  enum class Phase { kMapping, kWorking, kStalled, kLeft };

  bool writes_to(std::uint32_t member) const;
  bool reads_from(std::uint32_t member) const;
  bool map_loans();
  bool any_withdrawn() const;
  void add_up(std::size_t at, std::size_t bytes);
  void fetch(std::size_t at, std::size_t bytes);

  Context& context_;
  std::span<ControlBlock> seats_;
  std::span<const Rank> ranks_;
  std::uint32_t self_, members_;
  bool introduced_ = false;

  // The current call.
  const Call* call_ = nullptr;
  Phase phase_ = Phase::kMapping;
  std::size_t at_ = 0, end_ = 0;  // What is left of this member's work, in bytes of a part.
  std::vector<std::shared_ptr<const Pages>> pages_;
  std::vector<std::byte*> parts_;  // By member: the part of its input that concerns this one.
  std::vector<const std::byte*> operands_;
};

}  // namespace allsum
