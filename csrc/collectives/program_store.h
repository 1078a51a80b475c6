// A group's programs, by `program_key`.
#pragma once

#include <map>
#include <set>

#include "collectives/program.h"

namespace allsum {

struct ProgramStore {
  std::set<std::uint32_t> claimed;  // This rank is planning them, or has.
  std::map<std::uint32_t, std::map<std::uint64_t, std::string>> pieces;  // Arriving, by offset.
  std::map<std::uint32_t, Program> ready;
  std::set<std::uint32_t> inlined;  // Inline programs that have run, so every member has them.

  const Program* find(const Call& call) const {
    auto found = ready.find(program_key(call));
    return found == ready.end() ? nullptr : &found->second;
  }
};

}  // namespace allsum
