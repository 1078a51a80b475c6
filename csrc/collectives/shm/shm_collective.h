// The collectives of a group whose members all share one machine.
//
// Each member has a seat, where it posts each call's signature, and a few slots. A call runs in
// rounds, and a round uses one slot of each member, cut into cells:
//   stage    copy what others need of my input into my slot;
//   reduce   add up the cells meant for me, in the order of the members;
//   collect  copy what I need from the others' slots to my output.
// A slot is free again once every member has collected its round. Rounds are counted across calls.
// A member stages before it has seen the others' signatures, but reads nothing of theirs until
// then. A small reduction needs no rounds: its input is posted with the signature. Nor does a
// call whose inputs all lie in shared memory: see visit.h.
#pragma once

#include "collectives/shm/zero_copy.h"
#include "kernels/adaptive_copy.h"

namespace allsum {

class ShmCollective {
 public:
  static std::size_t bytes_for(std::size_t members);
  ShmCollective(Context& context, const Fd& memory, std::span<const Rank> members,
                std::uint32_t member);

  void begin(const Call& call);  // It must live until `stop`.
  Progress advance();  // Does a round's work at most, and never waits. Throws std::system_error.
  void stop();         // After this nobody touches the call's memory, even if it is not done.
  void set_asleep(bool asleep);  // While set, members that move on wake this rank.

 private:
  struct Range {
    const View* view = nullptr;
    std::size_t offset = 0, bytes = 0;
  };

  Descriptor& notice(std::uint32_t member) const { return seats_[member].notice(call_->number); }
  std::byte* cell(std::uint32_t member, std::uint64_t round, std::uint32_t index) const;
  std::byte* sum_cell(std::uint32_t owner, std::uint64_t round) const;
  Range piece(Range whole, std::uint64_t round) const;
  Range share(const std::vector<View>& parts, std::uint32_t owner) const;

  void plan_rounds();
  bool read_notices();
  void reduce_notices();
  bool stage();
  bool reduce();
  bool collect();
  Progress run_rounds(bool agreed);
  void wake_sleepers();

  Router& router_;
  Mapping mapping_;
  std::span<ControlBlock> seats_;
  std::span<const Rank> ranks_;
  std::uint32_t self_, members_;
  std::size_t slot_bytes_;
  std::uint64_t free_rounds_;  // Every round before this one is known to have a free slot.
  std::vector<const std::byte*> operands_;
  AdaptiveCopy copier_;
  ZeroCopy visit_;
  bool asleep_ = false;

  // The current call.
  const Call* call_ = nullptr;
  Signature signature_;  // Merged with those read so far.
  bool small_ = false, mismatched_ = false, unannounced_ = false;
  bool lent_ = false;    // No member is known to have refused to lend its input.
  bool to_all_ = false;  // All who need this member's input need the same bytes: one wide cell.
  std::uint32_t agreed_ = 0;  // How many members' notices have been read.
  std::uint64_t balance_ = 0;
  std::size_t cell_bytes_ = 0, share_bytes_ = 0;
  std::uint64_t first_ = 0, last_ = 0, staged_ = 0, reduced_ = 0, collected_ = 0;
};

}  // namespace allsum
