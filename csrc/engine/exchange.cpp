#include "engine/exchange.h"

#include "engine/program.h"

namespace allsum {
namespace {

using enum Collective;

std::size_t parts_in_value(Collective collective, std::size_t members) {
  if (collective == kAllToAll) return members * members;
  auto [inputs, outputs] = part_counts(collective, true, members);
  return std::max(inputs, outputs);
}

}  // namespace

Pattern Pattern::read(Bytes bytes, Rank size) {
  Reader in(bytes);
  Pattern pattern;
  pattern.tiny_bytes = in.below(kMaxPayload / 2);
  pattern.steps.resize(in.count());
  for (Step& step : pattern.steps) {
    step.sends.resize(in.count());
    for (Route& route : step.sends) route = read_route(in, size);
    step.operands = in.numbers(size);
    step.completes = in.below(2);
  }
  return pattern;
}

bool Pattern::carries(const Call& call, std::size_t members) const {
  const Signature& signature = call.signature;
  if (signature.collective == kBarrier) return true;
  return !(signature.flags & Signature::kUneven) &&
         signature.bytes <= tiny_bytes / parts_in_value(signature.collective, members);
}

Exchange::Exchange(Context& context, const Pattern& pattern, const Call& call, const Header& stamp,
                   std::uint32_t member, std::uint32_t members)
    : context_(context),
      pattern_(pattern),
      call_(call),
      stamp_(stamp),
      member_(member),
      members_(members),
      carries_data_(pattern.carries(call, members)),
      bytes_(carries_data_ ? call.signature.bytes * parts_in_value(call.collective(), members) : 0),
      message_(context.pool.take(sizeof(Signature) + bytes_)),
      balance_(call.balance) {
  std::memcpy(message_.get(), &call.signature, sizeof(Signature));
  if (!call.kernel) std::memset(value(), 0, bytes_);
  for (std::uint32_t part = 0; bytes_ && part < call.inputs.size(); ++part) {
    call.inputs[part].read(0, call.signature.bytes, value() + place_of(true, part));
  }
  send_step();
  advance();
}

Exchange::~Exchange() {
  if (unwritten_) context_.mesh.forget(this);
}

// Where in the value one of this member's input or output parts lies.
std::size_t Exchange::place_of(bool input, std::uint32_t part) const {
  std::size_t index = part;
  switch (call_.collective()) {
    case kAllGather:
    case kGather:
      if (input) index = member_;
      break;
    case kReduceScatter:
    case kScatter:
      if (!input) index = member_;
      break;
    case kAllToAll:
      index = input ? member_ * members_ + part : part * members_ + member_;
      break;
    default:
      break;
  }
  return index * call_.signature.bytes;
}

void Exchange::send_step() {
  if (step_ == pattern_.steps.size()) return;
  Header header = stamp_;
  header.kind = Kind::kVerdict;
  header.offset = balance_;
  for (const Route& route : pattern_.steps[step_].sends) {
    Frame frame = make_frame(context_.pool, header, {message_.get(), sizeof(Signature) + bytes_});
    frame.client = this;
    ++unwritten_;
    context_.mesh.send(route, std::move(frame));
  }
}

void Exchange::receive(Frame frame) {
  if (frame.header.length != sizeof(Signature) + bytes_ ||
      std::memcmp(frame.payload, message_.get(), sizeof(Signature)) != 0) {
    mismatched_ = true;
  }
  received_.try_emplace(frame.header.source, std::move(frame));
  advance();
}

void Exchange::advance() {
  std::vector<const std::byte*> values;
  while (step_ < pattern_.steps.size() && !mismatched_) {
    const Pattern::Step& step = pattern_.steps[step_];
    std::uint64_t balance = 0;
    values.clear();
    for (Rank operand : step.operands) {
      auto found = received_.find(operand);
      const bool own = operand == context_.rank;
      if (!own && found == received_.end()) return;
      balance += own ? balance_ : found->second.header.offset;
      values.push_back(own ? value() : found->second.payload + sizeof(Signature));
    }
    if (!values.empty()) {
      balance_ = balance;
      Kernel kernel = call_.kernel ? call_.kernel : find_kernel(DType::kUInt8, Op::kBor);
      kernel({values.data(), values.size(), value(), nullptr, bytes_,
              step.completes ? call_.divisor : 1});
    }
    mismatched_ = step.completes && balance_ != 0;
    if (mismatched_) return;
    ++step_;
    send_step();
    if (step_ < pattern_.steps.size() || bytes_ == 0) continue;
    for (std::uint32_t part = 0; part < call_.outputs.size(); ++part) {
      call_.outputs[part].write(0, call_.signature.bytes, value() + place_of(false, part));
    }
  }
}

}  // namespace allsum
