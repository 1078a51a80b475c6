// One member's part in a plan, as runtime/lowering.py writes it. It holds for any size and type.
#pragma once

#include <optional>

#include "engine/call.h"

namespace allsum {

struct Program {
  static constexpr std::uint64_t kWhole = std::uint64_t{1} << 31;

  struct Edge {
    Route route;
    std::uint32_t stream;  // The receiver numbers its streams: node by node, children, then feeder.
  };

  // This member's place in one tree. It adds its children's chunks to its input and passes them
  // to its parent. The result comes from its feeder, or from here if it is the root, and goes to
  // its output and its followers.
  struct Node {
    std::optional<std::uint32_t> input{}, output{};  // Parts of the call.
    std::uint64_t from = 0, to = kWhole;             // The slice, as shares of kWhole.
    std::vector<Rank> children{};
    std::optional<Edge> parent{};
    std::optional<Rank> feeder{};
    std::vector<Edge> followers{};
  };

  // A chunk is the geometric mean of the call's size and this, within limits.
  std::uint64_t chunk_scale = 1 << 20;
  std::uint64_t max_chunk = 256 << 10;
  std::vector<Node> nodes;

  static Program read(Bytes bytes, Rank size);  // Throws Malformed.
  bool fits(const Call& call) const;
};

Route read_route(Reader& in, Rank size);

// A plan depends on the collective and its root; a message's on its receiver.
inline std::uint32_t program_key(const Call& call) {
  return (call.is_message() ? call.peer : call.signature.root) << 8 |
         static_cast<std::uint32_t>(call.collective());
}

}  // namespace allsum
