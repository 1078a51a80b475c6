// Why a group failed. Python turns it into an exception.
#pragma once

#include <string>
#include <vector>

#include "transport/frame.h"

namespace allsum {

struct Fault {
  enum class Cause : std::uint8_t {
    kDied,      // `ranks` ended without saying bye.
    kLinkLost,  // `ranks` are the link's ends.
    kLeft,      // `ranks` closed the group, and a call needs them.
    kAborted,   // `ranks` gave up, for `reason`.
    kTimeout,   // `ranks` are those that everyone is waiting for.
    kMismatch,  // `ranks` made the calls in `sides`.
    kClosed,    // This rank closed the group.
  };

  Cause cause = Cause::kClosed;
  std::vector<Rank> ranks{};
  std::string reason{};
  std::vector<std::string> sides{};
  std::string during{};    // The call that first met the fault, in words.
  std::uint64_t call = 0;  // Collectives before this one may still finish; zero if unknown.

  void write(Writer& out) const {
    out.word(static_cast<std::uint64_t>(cause)).numbers(ranks).text(reason).text(during);
    out.word(call).word(sides.size());
    for (const std::string& side : sides) out.text(side);
  }

  static Fault read(Reader& in, Rank size) {
    Fault fault;
    fault.cause = static_cast<Cause>(in.below(static_cast<std::uint64_t>(Cause::kClosed)));
    fault.ranks = in.numbers(size);
    fault.reason = in.text();
    fault.during = in.text();
    fault.call = in.word();
    fault.sides.resize(in.count());
    for (std::string& side : fault.sides) side = in.text();
    return fault;
  }
};

}  // namespace allsum
