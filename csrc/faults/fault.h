// Why a group failed. Python turns it into an exception.
#pragma once

#include <string>
#include <system_error>
#include <vector>

#include "transport/frame.h"

namespace allsum {

struct Fault {
  enum class Cause : std::uint8_t {
    kDied,       // `ranks` ended without closing.
    kLinkLost,   // `ranks` are the link's ends.
    kLeft,       // `ranks` closed the group, and a call needs them.
    kAborted,    // `ranks` aborted, for `reason`.
    kTimeout,    // `ranks` are those that everyone is waiting for.
    kMismatch,   // `ranks` made the calls in `sides`.
    kExhausted,  // `ranks` ran out of `reason`: memory or file descriptors.
    kClosed,     // This rank closed the group.
  };

  Cause cause = Cause::kClosed;
  std::vector<Rank> ranks{};
  std::string reason{};
  std::vector<std::string> sides{};
  std::string during{};    // The call that first met the fault, in words.
  std::uint64_t call = 0;  // Collectives before this one may still finish; zero if unknown.
  std::vector<std::string> labels{};  // For kMismatch: the label of each side's call...
  std::vector<Rank> absent{};         // ...and the members that had not made theirs yet.
  double seconds = 0;                 // For kTimeout: how long the call has waited.

  void write(Writer& out) const {
    out.word(static_cast<std::uint64_t>(cause)).numbers(ranks).text(reason).text(during);
    out.word(call).numbers(absent).word(std::bit_cast<std::uint64_t>(seconds));
    for (const auto* texts : {&sides, &labels}) {
      out.word(texts->size());
      for (const std::string& text : *texts) out.text(text);
    }
  }

  static Fault read(Reader& in, Rank size) {
    Fault fault;
    fault.cause = static_cast<Cause>(in.below(static_cast<std::uint64_t>(Cause::kClosed)));
    fault.ranks = in.numbers(size);
    fault.reason = in.text();
    fault.during = in.text();
    fault.call = in.word();
    fault.absent = in.numbers(size);
    fault.seconds = std::bit_cast<double>(in.word());
    for (auto* texts : {&fault.sides, &fault.labels}) {
      texts->resize(in.count());
      for (std::string& text : *texts) text = in.text();
    }
    return fault;
  }
};

inline Fault aborted(Rank rank, std::string reason) {
  return {.cause = Fault::Cause::kAborted, .ranks = {rank}, .reason = std::move(reason)};
}

// The fault for an exception on `rank`: kExhausted if it ran out of something, else kAborted.
inline Fault fault_from(Rank rank, const std::exception& error) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  const int code = system ? system->code().value() : 0;
  const bool memory =
      dynamic_cast<const std::bad_alloc*>(&error) || code == ENOMEM || code == ENOBUFS;
  if (!memory && code != EMFILE && code != ENFILE) {
    return aborted(rank, std::string("it met an error: ") + error.what());
  }
  return {.cause = Fault::Cause::kExhausted,
          .ranks = {rank},
          .reason = memory ? "memory" : "file descriptors"};
}

}  // namespace allsum
