#include "engine/call.h"

#include <algorithm>

namespace allsum {
namespace {

using enum Collective;

// An output this large would not stay in the cache.
constexpr std::size_t kNonTemporalBytes = 8 << 20;

constexpr std::size_t kShownLetters = 150;

constexpr const char* kNames[kCollectives] = {
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather",
    "scatter",    "all_to_all", "barrier",        "send",      "recv"};

bool has_root(Collective c) { return c >= kBroadcast && c <= kScatter; }

std::string list_lengths(const std::vector<View>& parts, std::size_t item_bytes) {
  constexpr std::size_t kShown = 16;
  std::string text = "[";
  for (std::size_t i = 0; i < std::min(parts.size(), kShown); ++i) {
    text += (i ? ", " : "") + std::to_string(parts[i].bytes() / item_bytes);
  }
  return text + (parts.size() > kShown ? ", ...]" : "]");
}

[[noreturn]] void refuse(const Call& call, const std::string& why) {
  throw BadCall(std::string(name_of(call.collective())) + ": " + why);
}

[[noreturn]] void refuse_lengths(const Call& call) {
  const std::size_t item = size_of(call.signature.dtype);
  refuse(call, "the lengths of the input's parts, " + list_lengths(call.inputs, item) +
                   ", do not fit those of the output's, " + list_lengths(call.outputs, item));
}

// Each transfer is added by its sender and subtracted by its receiver.
std::uint64_t length_checksum_of(const Call& call, std::uint32_t member) {
  std::uint64_t length_checksum = 0;
  for (std::uint32_t other = 0; other < call.inputs.size(); ++other) {
    length_checksum += mix(mix(mix(0, member), other), call.inputs[other].bytes());
    length_checksum -= mix(mix(mix(0, other), member), call.outputs[other].bytes());
  }
  return length_checksum;
}

void sign_lengths(Call& call, std::uint32_t member) {
  Signature& signature = call.signature;
  const auto &inputs = call.inputs, &outputs = call.outputs;
  if (inputs.empty() && outputs.empty()) return;
  const auto& many = inputs.size() > outputs.size() ? inputs : outputs;
  auto own = [&](const auto& parts) { return parts[parts.size() > 1 ? member : 0].bytes(); };
  if (!inputs.empty() && !outputs.empty() && own(inputs) != own(outputs)) refuse_lengths(call);
  auto even = [&](const auto& parts) {
    return std::ranges::all_of(parts, [&](auto& part) { return part.bytes() == own(many); });
  };
  if (call.collective() == kAllToAll && (signature.flags & Signature::kUneven)) {
    call.length_checksum = length_checksum_of(call, member);
  } else if (even(inputs) && even(outputs)) {
    signature.bytes = own(many);
  } else if (call.collective() == kAllGather || call.collective() == kReduceScatter) {
    signature.flags |= Signature::kUneven;
    for (const View& part : many) {
      signature.bytes += part.bytes();
      signature.detail = mix(signature.detail, part.bytes());
    }
  } else {
    refuse_lengths(call);
  }
}

// Axes of length 1 do not count. Uneven parts differ in their first axis, so only rows are
// compared.
void sign_shape(Call& call) {
  const bool uneven = call.signature.flags & Signature::kUneven;
  std::uint64_t hash = 0;
  std::size_t axes = uneven;
  for (std::ptrdiff_t length : std::span(call.shape).subspan(uneven)) {
    if (length == 1) continue;
    hash = mix(hash, length);
    ++axes;
  }
  if (axes > 1) call.signature.shape = hash | 1;
}

// Adds a text to the signature, and shortens it for use in errors.
void sign_text(Signature& signature, std::string& text) {
  std::uint64_t& hash = signature.detail;
  hash = mix(hash, text.size());
  for (unsigned char letter : text) hash = mix(hash, letter);
  if (text.size() <= kShownLetters) return;
  text = text.substr(0, kShownLetters) + "... (hash " + std::to_string(hash % 10000) + ")";
}

void sign_rounding(Call& call) {
  const Signature& signature = call.signature;
  const std::string option = std::string("compress=\"") + name_of(call.rounding) + "\"";
  if (call.collective() != kAllReduce && call.collective() != kReduceScatter)
    refuse(call, option + " is only for all_reduce and reduce_scatter");
  if (coded_width(signature.dtype) == 0) {
    refuse(call, option + " rounds floats of up to 64 bits, so it cannot take " +
                     name_of(signature.dtype) + ". Leave it out, or convert the array");
  }
  if (signature.op != Op::kSum && signature.op != Op::kAvg)
    refuse(call, option + " is for sum and avg, not " + name_of(signature.op));
  call.signature.detail = mix(signature.detail, static_cast<std::uint64_t>(call.rounding));
}

void check_errors(const Call& call) {
  const View& errors = call.errors[0];
  if (call.collective() != kAllReduce || !errors.direct(0) ||
      errors.bytes() != call.inputs[0].bytes())
    refuse(call,
           "the array for rounding errors must be contiguous, and like an all_reduce's input");
}

std::string describe_shape(const Call& call) {
  if (call.signature.shape == 0) return "";
  const bool uneven = call.signature.flags & Signature::kUneven;
  std::string axes = uneven ? "n" : std::to_string(call.shape[0]);
  for (auto length : std::span(call.shape).subspan(1)) axes += ", " + std::to_string(length);
  return " in shape (" + axes + ")";
}

bool collide(const View& a, const View& b) {
  auto [a_low, a_high] = a.extent();
  auto [b_low, b_high] = b.extent();
  return a.bytes() && b.bytes() && a_low < b_high && b_low < a_high;
}

std::pair<const std::byte*, const std::byte*> extent_of(const std::vector<View>& parts) {
  auto all = parts.front().extent();
  for (const View& part : parts) {
    auto [low, high] = part.extent();
    all = {std::min(all.first, low), std::max(all.second, high)};
  }
  return all;
}

}  // namespace

const char* name_of(Collective collective) { return kNames[static_cast<int>(collective)]; }

PartCounts part_counts(Collective collective, bool is_root, std::size_t members) {
  const std::size_t at_root = is_root ? 1 : 0;
  // clang-format off
  switch (collective) {
    case kAllReduce: return {1, 1};
    case kAllGather: return {1, members};
    case kReduceScatter: return {members, 1};
    case kBroadcast: return {at_root, 1 - at_root};
    case kReduce: return {1, at_root};
    case kGather: return {1, at_root * members};
    case kScatter: return {at_root * members, 1};
    case kAllToAll: return {members, members};
    case kSend: return {1, 0};
    case kRecv: return {0, 1};
    case kBarrier: break;
  }
  // clang-format on
  return {0, 0};
}

std::size_t Call::bytes() const {
  auto total = [](const std::vector<View>& parts) {
    std::size_t bytes = 0;
    for (const View& part : parts) bytes += part.bytes();
    return bytes;
  };
  return std::max(total(inputs), total(outputs));
}

void Call::prepare(std::uint32_t member, std::uint32_t members) {
  if (reduces()) {
    kernel = find_kernel(signature.dtype, signature.op);
    if (!kernel) {
      refuse(*this, std::string(name_of(signature.op)) + " is not defined for " +
                        (type_name.empty() ? name_of(signature.dtype) : type_name));
    }
    if (signature.op == Op::kAvg) divisor = members;
  }
  if (rounding != Rounding::kNone) sign_rounding(*this);
  if (!errors.empty()) check_errors(*this);
  if (!type_name.empty()) sign_text(signature, type_name);
  if (!label.empty()) sign_text(signature, label);
  auto splits = [item = size_of(signature.dtype)](const View& part) { return part.bytes() % item; };
  if (std::ranges::any_of(inputs, splits) || std::ranges::any_of(outputs, splits))
    refuse(*this, "a part splits an element");
  sign_lengths(*this, member);
  if (!shape.empty()) sign_shape(*this);
  // A sum is written over an input that has just been read, and so is in the cache already.
  if (!kernel && !outputs.empty() && outputs[0].bytes() * outputs.size() >= kNonTemporalBytes) {
    for (View& output : outputs) output.stream();
  }
}

void Call::clear() {
  static_cast<CallState&>(*this) = {};
  inputs.clear();
  outputs.clear();
  errors.clear();
  type_name.clear();
  label.clear();
  shape.clear();
  warning.reset();
  done.store(false, std::memory_order_relaxed);
}

void Call::protect_inputs(std::uint32_t member) {
  if (inputs.empty() || outputs.empty()) return;
  if (inputs.size() + outputs.size() == 2 && inputs[0] == outputs[0]) return;
  auto [in_low, in_high] = extent_of(inputs);
  auto [out_low, out_high] = extent_of(outputs);
  if (in_high <= out_low || out_high <= in_low) return;
  // A member's own part may be the same memory on both sides: it is read before it is written.
  const View* own_input = &inputs[inputs.size() > 1 ? member : 0];
  const View* own_output = &outputs[outputs.size() > 1 ? member : 0];
  std::vector<View*> exposed;
  std::size_t bytes = 0;
  for (View& input : inputs) {
    auto endangers = [&](const View& output) {
      bool in_place = &input == own_input && &output == own_output && input == output;
      return !in_place && collide(input, output);
    };
    if (std::ranges::none_of(outputs, endangers)) continue;
    exposed.push_back(&input);
    bytes += input.bytes();
  }
  snapshot.resize(bytes);
  std::byte* copy = snapshot.data();
  for (View* input : exposed) {
    input->read(0, input->bytes(), copy);
    *input = View(copy, input->bytes());
    copy += input->bytes();
  }
}

std::string describe_elements(DType dtype, std::uint64_t bytes, const std::string& type_name) {
  return std::to_string(bytes / size_of(dtype)) + " " + name_of(dtype) +
         (type_name.empty() ? "" : " of " + type_name);
}

std::string Call::describe() const {
  std::string text = name_of(collective());
  if (signature.flags & Signature::kInternal) text = "allsum's own " + text;
  if (collective() == kBarrier) return text;
  std::string options = reduces() ? name_of(signature.op) : "";
  if (rounding != Rounding::kNone) options += std::string(", compress=") + name_of(rounding);
  if (has_root(collective())) {
    options += (options.empty() ? "root=" : ", root=") + std::to_string(signature.root);
  } else if (is_message()) {
    options = collective() == kSend ? "to " : "from ";
    options += peer == kAnyMember ? "any rank" : std::to_string(peer);
    options += ", tag=" + std::to_string(static_cast<std::int64_t>(tag));
  }
  if (!options.empty()) text += "(" + options + ")";
  if (!(signature.flags & Signature::kUneven)) {
    const bool cut =
        collective() == kReduceScatter || collective() == kScatter || collective() == kAllToAll;
    return text + " of " + describe_elements(signature.dtype, signature.bytes, type_name) +
           describe_shape(*this) + (cut ? " for each rank" : "");
  }
  const std::size_t item = size_of(signature.dtype);
  if (collective() == kAllToAll) {
    text +=
        " sending " + list_lengths(inputs, item) + " and receiving " + list_lengths(outputs, item);
  } else {
    text += " of " + list_lengths(collective() == kAllGather ? outputs : inputs, item);
  }
  return text + " " + name_of(signature.dtype) + (type_name.empty() ? "" : " of " + type_name) +
         describe_shape(*this);
}

}  // namespace allsum
