#include "collectives/program.h"

#include <algorithm>

namespace allsum {
namespace {

// An optional number is written plus one, or as zero.
std::optional<std::uint32_t> read_optional(Reader& in, Rank size) {
  std::uint32_t value = in.below(std::uint64_t{size} + 1);
  return value ? std::optional(value - 1) : std::nullopt;
}

Program::Edge read_edge(Reader& in, Rank size) {
  return {read_route(in, size), in.below(UINT32_MAX), in.below(UINT32_MAX)};
}

Program::Node read_node(Reader& in, Rank size) {
  Program::Node node;
  node.input = read_optional(in, size);
  node.output = read_optional(in, size);
  node.from = in.below(Program::kWhole + 1);
  node.to = in.below(Program::kWhole + 1);
  node.children = in.numbers(size);
  node.own_place = in.below(node.children.size() + 1);
  if (in.below(2)) node.parent = read_edge(in, size);
  node.completes = in.below(2);
  node.feeder = read_optional(in, size);
  node.followers.resize(in.count());
  for (auto& follower : node.followers) follower = read_edge(in, size);

  const bool is_root = !node.parent && !node.feeder;
  require(node.from <= node.to, "a slice that ends before it begins");
  require(node.input || (node.feeder && !node.parent && node.children.empty()),
          "a node with nothing to send");
  require(node.output || !(node.feeder || (is_root && !node.children.empty())),
          "a node with nowhere to put its result");
  require(node.parent || !node.feeder || node.children.empty(), "a sum that goes nowhere");
  require(is_root || node.feeder || node.followers.empty(), "followers of a node with no result");
  return node;
}

}  // namespace

Route read_route(Reader& in, Rank size) {
  Route route = in.numbers(std::uint64_t{size} << 8);
  require(!route.empty() && route.size() <= kMaxHops, "a route of an impossible length");
  return route;
}

Program Program::read(Bytes bytes, Rank size) {
  Reader in(bytes);
  Program program;
  program.ride = static_cast<Ride>(in.below(static_cast<int>(Ride::kGathered) + 1));
  program.chunks = {in.word(), in.below(kMaxPayload + 1), in.word(), in.word()};
  require(program.chunks.most >= 64, "chunks too small for an element");
  for (std::size_t left = in.count(); left > 0; --left)
    program.nodes.push_back(read_node(in, size));
  return program;
}

bool Program::fits(const Call& call) const {
  return std::ranges::all_of(nodes, [&](const Node& node) {
    if (node.input && *node.input >= call.inputs.size()) return false;
    if (node.output && *node.output >= call.outputs.size()) return false;
    if (!node.children.empty() && !call.kernel) return false;
    return !node.input || !node.output ||
           call.inputs[*node.input].bytes() == call.outputs[*node.output].bytes();
  });
}

}  // namespace allsum
