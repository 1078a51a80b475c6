// One member's part in a plan, as runtime/lowering.py writes it. It is right for any size and type.
#pragma once

#include <optional>

#include "collectives/chunks.h"
#include "collectives/program_key.h"

namespace allsum {

// Whether a call's data rides on the exchange, and how it is reduced there.
enum class Ride {
  kNone,
  kFolded,    // At every step.
  kGathered,  // At the end, in the order of the members.
};

struct Program {
  static constexpr std::uint64_t kWhole = std::uint64_t{1} << 31;

  struct Edge {
    Route route;
    std::uint32_t stream;  // The receiver numbers its streams: node by node, children, then feeder.
    std::uint32_t bundle = 0;  // Unless zero, the same on all edges of one route and step.
  };

  // This member's place in one tree. It adds its children's chunks to its input and passes them
  // to its parent. The result comes from its feeder, or from here if it is the root, and goes to
  // its output and its followers.
  struct Node {
    std::optional<std::uint32_t> input{}, output{};  // Parts of the call.
    std::uint64_t from = 0, to = kWhole;             // The slice, as shares of kWhole.
    std::vector<Rank> children{};
    std::uint32_t own_place = 0;  // So many children are added before the input.
    std::optional<Edge> parent{};
    bool completes = false;  // The sum is whole here, and `parent` is who wants the result.
    std::optional<Rank> feeder{};
    std::vector<Edge> followers{};
  };

  Ride ride = Ride::kNone;  // Otherwise there are no nodes.
  ChunkRule chunks;
  std::vector<Node> nodes;

  static Program read(Bytes bytes, Rank size);  // Throws Malformed.
  bool fits(const Call& call) const;
};

Route read_route(Reader& in, Rank size);

}  // namespace allsum
