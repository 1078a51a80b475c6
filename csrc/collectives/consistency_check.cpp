#include "collectives/consistency_check.h"

namespace allsum {
namespace {

using enum Collective;

constexpr std::size_t kTinyBytes = 1024;

std::size_t parts_in_value(Collective collective, std::size_t members, Ride ride) {
  if (ride == Ride::kNone) return 0;
  if (collective == kAllToAll) return members * members;
  auto [inputs, outputs] = part_counts(collective, true, members);
  return std::max<std::size_t>({inputs, outputs, 1}) * (ride == Ride::kGathered ? members : 1);
}

}  // namespace

Pattern Pattern::read(Bytes bytes, Rank size) {
  Reader in(bytes);
  Pattern pattern;
  pattern.steps.resize(in.count());
  for (Step& step : pattern.steps) {
    step.sends.resize(in.count());
    for (Route& route : step.sends) route = read_route(in, size);
    step.operands = in.numbers(size);
    step.completes = in.below(2);
  }
  return pattern;
}

bool ConsistencyCheck::always_carries(const Call& call, std::size_t members) {
  const Signature& signature = call.signature;
  const std::size_t most = signature.flags & Signature::kInternal ? kTinyBytes : 0;
  return !(signature.flags & Signature::kUneven) &&
         signature.bytes <= most / parts_in_value(call.collective(), members, Ride::kFolded);
}

bool ConsistencyCheck::can_carry(const Call& call, std::size_t members, Ride ride) {
  const std::size_t room = kMaxPayload - sizeof(Signature);
  return !(call.signature.flags & Signature::kUneven) && (call.kernel || ride != Ride::kGathered) &&
         call.signature.bytes <= room / parts_in_value(call.collective(), members, ride);
}

ConsistencyCheck::ConsistencyCheck(Context& context, const Pattern& pattern, const Call& call,
                                   const Header& stamp, std::uint32_t member, std::uint32_t members,
                                   Ride ride)
    : context_(context),
      pattern_(pattern),
      call_(call),
      signature_(call.signature),
      stamp_(stamp),
      member_(member),
      members_(members),
      ride_(ride),
      bytes_(call.signature.bytes * parts_in_value(call.collective(), members, ride)),
      message_(context.pool.take(sizeof(Signature) + bytes_)),
      balance_(call.balance) {
  std::memcpy(message_.get(), &call.signature, sizeof(Signature));
  if (!call.kernel || ride == Ride::kGathered) std::memset(value(), 0, bytes_);
  std::byte* own = value() + (ride == Ride::kGathered ? bytes_ / members * member : 0);
  for (std::uint32_t part = 0; bytes_ && part < call.inputs.size(); ++part) {
    call.inputs[part].read(0, call.signature.bytes, own + place_of(true, part));
  }
  send_step();
  advance();
}

ConsistencyCheck::~ConsistencyCheck() {
  if (unwritten_) context_.router.forget(this);
}

// Where in the value one of this member's input or output parts lies.
std::size_t ConsistencyCheck::place_of(bool input, std::uint32_t part) const {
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

void ConsistencyCheck::send_step() {
  if (step_ == pattern_.steps.size()) return;
  Header header = stamp_;
  header.kind = Kind::kVerdict;
  header.offset = balance_;
  header.length = sizeof(Signature) + bytes_;
  for (const Route& route : pattern_.steps[step_].sends) {
    ++unwritten_;
    context_.router.send(route, {.header = header, .payload = message_.get(), .client = this});
  }
}

void ConsistencyCheck::receive(Frame frame) {
  Signature theirs;
  const bool fits = frame.header.length == sizeof(Signature) + bytes_;
  if (fits) std::memcpy(&theirs, frame.payload, sizeof(Signature));
  mismatched_ |= !fits || !signature_.merge(theirs);
  received_.try_emplace(frame.header.source, std::move(frame));
  advance();
}

void ConsistencyCheck::advance() {
  while (step_ < pattern_.steps.size() && !mismatched_) {
    const Pattern::Step& step = pattern_.steps[step_];
    std::uint64_t balance = 0;
    values_.clear();
    for (Rank operand : step.operands) {
      auto found = received_.find(operand);
      const bool own = operand == context_.rank;
      if (!own && found == received_.end()) return;
      balance += own ? balance_ : found->second.header.offset;
      values_.push_back(own ? value() : found->second.payload + sizeof(Signature));
    }
    if (!values_.empty()) balance_ = balance;
    mismatched_ = step.completes && balance_ != 0;
    if (mismatched_) return;
    const bool last = ++step_ == pattern_.steps.size();
    std::byte* output = last && !values_.empty() ? output_for_value() : nullptr;
    if (!values_.empty() && (bytes_ > 0 || signature_.shape != call_.signature.shape)) {
      fold(output ? output : unlent_value(), step.completes);
    }
    send_step();
    if (last && !output && bytes_ > 0) deliver();
  }
}

// The caller's array, if the whole value belongs there as it is.
std::byte* ConsistencyCheck::output_for_value() const {
  const bool whole = call_.outputs.size() == 1 && bytes_ == call_.signature.bytes;
  return whole ? call_.outputs[0].direct(0) : nullptr;
}

// Frames that have yet to leave keep the value that they were given.
std::byte* ConsistencyCheck::unlent_value() {
  if (unwritten_ > 0) {
    lent_.push_back(std::exchange(message_, context_.pool.take(sizeof(Signature) + bytes_)));
  }
  std::memcpy(message_.get(), &signature_, sizeof(Signature));
  return value();
}

void ConsistencyCheck::fold(std::byte* result, bool completes) {
  const bool reduces = call_.kernel && ride_ == Ride::kFolded;
  Kernel kernel = reduces ? call_.kernel : find_kernel(DType::kUInt8, Op::kBor);
  kernel({values_.data(), values_.size(), result, nullptr, bytes_,
          reduces && completes ? call_.divisor : 1});
}

void ConsistencyCheck::deliver() {
  for (std::uint32_t part = 0; part < call_.outputs.size(); ++part) {
    const std::byte* result = value() + place_of(false, part);
    Block sum;
    if (ride_ == Ride::kGathered) {
      std::vector<const std::byte*> inputs;
      for (std::size_t at = 0; at < bytes_; at += bytes_ / members_) inputs.push_back(result + at);
      sum = context_.pool.take(call_.signature.bytes);
      call_.kernel(
          {inputs.data(), members_, sum.get(), nullptr, call_.signature.bytes, call_.divisor});
      result = sum.get();
    }
    call_.outputs[part].write(0, call_.signature.bytes, result);
  }
}

}  // namespace allsum
