#include "collectives/point_to_point.h"

#include <algorithm>

namespace allsum {
namespace {

using Mode = Matching::Mode;

// Small standard sends that the receiver has no room for are copied, up to this much in a group.
// Each also counts for its bookkeeping.
constexpr std::size_t kMostBufferedBytes = 64 << 20, kBookkeepingBytes = 1 << 10;

// The hash of a message's signature, which is the same at both its ends.
std::uint32_t signature_hash_of(const Call& call) {
  Signature signature = call.signature;
  signature.collective = Collective::kSend;
  return signature.hash();
}

bool agrees(const Call& call, const Header& header, std::uint64_t bytes) {
  return bytes == call.signature.bytes && header.signature_hash == signature_hash_of(call) &&
         header.stream == static_cast<std::uint32_t>(call.signature.dtype);
}

bool any_tag_matches(std::uint64_t tag) { return static_cast<std::int64_t>(tag) >= 0; }

// Makes a receive describe its message. One of any length takes on the message's.
void pair_up(Call& call, std::uint32_t member, const Header& header, std::uint64_t bytes) {
  call.peer = member;
  call.tag = header.offset;
  call.number = header.call;
  call.matched = true;
  if (!call.matching.exact()) call.signature.bytes = bytes;
}

// Cuts the output of a receive to its message, or replaces one that is too short.
void fit_output(Call& call) {
  const std::size_t bytes = call.signature.bytes;
  View& output = call.outputs[0];
  if (bytes == output.bytes()) return;
  if (bytes > output.bytes()) call.overflow.reset(new std::byte[bytes]);
  output = View(call.overflow ? call.overflow.get() : output.direct(0), bytes);
}

// Returns a send of the same bytes that owns them.
std::shared_ptr<Call> copy_of(const Call& send) {
  auto copy = std::make_shared<Call>();
  static_cast<CallState&>(*copy) = send;
  copy->trace_serial = 0;
  const std::size_t bytes = send.signature.bytes;
  copy->snapshot.resize(bytes);
  if (bytes) send.inputs[0].read(0, bytes, copy->snapshot.data());
  copy->inputs.emplace_back(copy->snapshot.data(), bytes);
  return copy;
}

// The oldest entry with this tag and member, or the end.
auto oldest(auto& entries, std::uint64_t tag, std::uint32_t member) {
  auto found = entries.lower_bound({tag, member, 0});
  const bool fits = found != entries.end() && std::get<0>(found->first) == tag &&
                    std::get<1>(found->first) == member;
  return fits ? found : entries.end();
}

template <class Iterator>
Iterator older(Iterator a, Iterator b, Iterator end) {
  return a == end || (b != end && std::get<2>(b->first) < std::get<2>(a->first)) ? b : a;
}

// The oldest entry with this tag that a receive from `member` takes, or the end.
auto oldest_from(auto& entries, std::uint64_t tag, std::uint32_t member) {
  if (member != kAnyMember) return oldest(entries, tag, member);
  auto found = entries.end();
  for (auto next = entries.lower_bound({tag, 0, 0});
       next != entries.end() && std::get<0>(next->first) == tag;
       next = entries.lower_bound({tag, std::get<1>(next->first) + 1, 0})) {
    found = older(found, next, entries.end());
  }
  return found;
}

}  // namespace

void PointToPoint::Transfer::run(const Program& chosen) {
  program = &chosen;
  executor.emplace(messages.context_, chosen, *call, messages.stamp(*call));
  executor->owner = owner;
  executor->on_written = [this] { check_done(); };
  executor->start();
}

void PointToPoint::Transfer::envelope_passed() {
  passed = true;
  check_done();
}

void PointToPoint::Transfer::check_done() {
  if (done || !passed || (executor && !executor->done())) return;
  if (call->matching.mode == Mode::kSynchronous && !call->matched) return;
  done = true;
  next_done = std::exchange(messages.done_, this);
}

PointToPoint::PointToPoint(Context& context, std::uint64_t group, std::span<const Rank> members)
    : context_(context),
      group_(group),
      ranks_(members),
      member_(std::ranges::find(members, context.rank) - members.begin()) {}

PointToPoint::~PointToPoint() {
  for (const auto& [key, envelope] : unmatched_) context_.refund(envelope.frame.header);
}

Header PointToPoint::stamp(const Call& call) const {
  return {.flags = kMessage,
          .group = group_,
          .call = call.number,
          .signature_hash = signature_hash_of(call)};
}

void PointToPoint::send(std::shared_ptr<Call> call, const Program* program) {
  const Rank receiver = ranks_[call->peer];
  const std::uint64_t bytes = call->inputs[0].bytes();
  const bool small = bytes <= kEagerBytes && call->matching.mode != Mode::kSynchronous;
  const bool eager = small && context_.spend_allowance(receiver, bytes);
  const bool buffered =
      small && !eager && !call->matching.exact() && buffered_bytes_ < kMostBufferedBytes;
  call->number = ++peers_[call->peer].sent;
  Transfer& transfer = add_transfer(buffered ? copy_of(*call) : call);
  if (buffered) {
    buffered_bytes_ += transfer.buffered_bytes = bytes + kBookkeepingBytes;
    finish(*call);
    call = transfer.call;
  }

  Frame frame{stamp(*call)};
  frame.header.kind = Kind::kEnvelope;
  frame.header.stream = static_cast<std::uint32_t>(call->signature.dtype);
  frame.header.offset = call->tag;
  frame.client = &transfer;
  if (eager) {
    frame.header.flags |= kEager;
    frame.lend(context_.pool, call->inputs[0], 0, bytes);
    return context_.router.send(context_.routes[receiver], std::move(frame));
  }
  frame.header.length = sizeof bytes;
  frame.hold(context_.pool.copy(std::as_bytes(std::span(&bytes, 1))));
  context_.router.send(context_.routes[receiver], std::move(frame));
  if (!program || !program->fits(*call, ranks_.size())) {
    transfer.direct.nodes = {{.input = 0, .bcast_children = {{context_.routes[receiver], 0}}}};
    program = &transfer.direct;
  }
  transfer.run(*program);
}

void PointToPoint::note_sent(const Transfer& transfer) {
  const std::uint64_t number = transfer.call->number;
  context_.receipts.note_message(group_, number, context_.routes[ranks_[transfer.call->peer]]);
  if (!transfer.program) return;
  for (const Program::Node& node : transfer.program->nodes) {
    for (const Program::Edge& edge : node.bcast_children)
      context_.receipts.note_message(group_, number, edge.route);
  }
}

auto PointToPoint::add_transfer(std::shared_ptr<Call> call) -> Transfer& {
  const TransferKey key{call->collective(), call->peer, call->number};
  return transfers_.try_emplace(key, *this, std::move(call)).first->second;
}

auto PointToPoint::unmatched_for(const Call& call) -> Unmatched::iterator {
  if (call.matching.exact() || call.tag != kAnyTag)
    return oldest_from(unmatched_, call.tag, call.peer);
  if (!unmatched_tags_) {
    unmatched_tags_.emplace();
    for (const auto& [key, envelope] : unmatched_) note_tag(key);
  }
  auto found = oldest_from(*unmatched_tags_, kAnyTag, call.peer);
  if (found == unmatched_tags_->end()) return unmatched_.end();
  return unmatched_.find({found->second, std::get<1>(found->first), std::get<2>(found->first)});
}

void PointToPoint::note_tag(const MatchKey& key) {
  const auto [tag, member, order] = key;
  if (unmatched_tags_ && any_tag_matches(tag)) (*unmatched_tags_)[{kAnyTag, member, order}] = tag;
}

auto PointToPoint::take(Unmatched::iterator entry) -> Envelope {
  const auto [tag, member, order] = entry->first;
  if (unmatched_tags_) unmatched_tags_->erase({kAnyTag, member, order});
  return std::move(unmatched_.extract(entry).mapped());
}

auto PointToPoint::posted_for(std::uint32_t member, const Header& header) -> Posted::iterator {
  if (mismatch_) return posted_.end();  // The receive that differed must not take the next message.
  auto with_tag = [&](std::uint64_t tag) {
    return older(oldest(posted_, tag, member), oldest(posted_, tag, kAnyMember), posted_.end());
  };
  if (!unmatched_tags_ || !any_tag_matches(header.offset)) return with_tag(header.offset);
  return older(with_tag(header.offset), with_tag(kAnyTag), posted_.end());
}

void PointToPoint::post(std::shared_ptr<Call> call) {
  peers_[call->peer].posted += call->matching.exact();
  exact_posted_ += call->matching.exact();
  call->number = ++order_;  // Until it is matched, for `cancel`.
  const MatchKey key{call->tag, call->peer, call->number};
  posted_.emplace(key, std::move(call));
}

void PointToPoint::unpost(Posted::iterator entry) {
  peers_[std::get<1>(entry->first)].posted -= entry->second->matching.exact();
  exact_posted_ -= entry->second->matching.exact();
  posted_.erase(entry);
}

void PointToPoint::post_receive(std::shared_ptr<Call> call) {
  auto found = unmatched_for(*call);
  if (found == unmatched_.end() || mismatch_) return post(std::move(call));
  if (call->matching.mode == Mode::kProbe) return answer_probe(*call, found->second);
  open(call, take(found));
  if (mismatch_) post(std::move(call));  // To fail with the rest.
}

bool PointToPoint::take_delivered(const std::shared_ptr<Call>& call) {
  auto found = unmatched_for(*call);
  if (found == unmatched_.end() || mismatch_) return false;
  const Header& header = found->second.frame.header;
  if (!(header.flags & kEager)) return false;
  if (call->matching.exact() && !agrees(*call, header, found->second.bytes)) return false;
  post_receive(call);
  return true;
}

bool PointToPoint::cancel(Call& call) {
  auto found = posted_.find({call.tag, call.peer, call.number});
  if (found == posted_.end() || found->second.get() != &call) return false;
  finish(call);
  unpost(found);
  return true;
}

void PointToPoint::answer_probe(Call& call, const Envelope& envelope) {
  pair_up(call, envelope.member, envelope.frame.header, envelope.bytes);
  finish(call);
}

void PointToPoint::match(Envelope envelope) {
  auto found = posted_for(envelope.member, envelope.frame.header);
  while (found != posted_.end() && found->second->matching.mode == Mode::kProbe) {
    answer_probe(*found->second, envelope);
    unpost(found);
    found = posted_for(envelope.member, envelope.frame.header);
  }
  if (found == posted_.end()) {
    const MatchKey key{envelope.frame.header.offset, envelope.member, ++order_};
    unmatched_.emplace(key, std::move(envelope));
    return note_tag(key);
  }
  open(found->second, std::move(envelope));
  if (!mismatch_) unpost(found);  // Otherwise, as after an exception, it fails with the rest.
}

void PointToPoint::open(const std::shared_ptr<Call>& call, Envelope envelope) {
  const Header& header = envelope.frame.header;
  context_.refund(header);
  pair_up(*call, envelope.member, header, envelope.bytes);
  if (!call->matching.exact()) fit_output(*call);
  if (!agrees(*call, header, envelope.bytes)) {
    const auto dtype = static_cast<DType>(header.stream);
    const char* type = dtype == DType::kBytes ? "its own type" : "";
    mismatch_ = {
        .cause = Fault::Cause::kMismatch,
        .ranks = {header.source, context_.rank},
        .sides = {"send of " + describe_elements(dtype, envelope.bytes, type), call->describe()},
        .during = "a message",
        .labels = {"", call->label},
    };
  } else if (header.flags & kEager) {
    call->outputs[0].write(0, envelope.bytes, envelope.frame.payload);
    finish(*call);
  } else {
    Transfer& transfer = add_transfer(call);
    transfer.direct.nodes = {{.output = 0, .bcast_parent = header.source}};
    transfer.run(transfer.direct);
    if (envelope.bytes == 0) {  // No credit is due, but a synchronous send waits for some.
      Header credit = stamp(*call);
      credit.kind = Kind::kCredit;
      context_.tell(header.source, credit);
    }
    transfer.envelope_passed();
  }
}

PointToPoint::Transfer* PointToPoint::transfer_for(std::uint32_t member, const Header& header) {
  const Collective side = header.kind == Kind::kCredit ? Collective::kSend : Collective::kRecv;
  auto found = transfers_.find({side, member, header.call});
  return found == transfers_.end() ? nullptr : &found->second;
}

Placement PointToPoint::place(std::uint32_t member, const Header& header) {
  if (header.kind == Kind::kEnvelope) return place_envelope(member, header);
  Transfer* transfer = transfer_for(member, header);
  return transfer && transfer->executor ? transfer->executor->place(header) : Placement{};
}

// A small message whose receive is waiting is matched by its header, and read straight into place.
Placement PointToPoint::place_envelope(std::uint32_t member, const Header& header) {
  Peer& sender = peers_[member];
  if (!(header.flags & kEager) || !header.length || header.call != sender.received + 1) return {};
  auto found = posted_for(member, header);
  if (found == posted_.end()) return {};
  Call& call = *found->second;
  // A probe has an empty output, so nothing fits.
  const bool fits = call.matching.exact() ? agrees(call, header, header.length)
                                          : header.length <= call.outputs[0].bytes();
  std::byte* address = call.outputs[0].direct(0);
  if (!fits || !address) return {};
  pair_up(call, member, header, header.length);
  ++sender.received;
  Transfer& transfer = add_transfer(found->second);
  unpost(found);
  return {address, &transfer};
}

void PointToPoint::receive(std::uint32_t member, Frame frame) {
  const Header header = frame.header;
  if (header.kind != Kind::kEnvelope) {
    Transfer* transfer = transfer_for(member, header);
    if (!transfer || !transfer->executor) return;
    transfer->call->matched = true;
    transfer->executor->receive(std::move(frame));
    return transfer->check_done();
  }
  Peer& sender = peers_[member];
  if (header.length && !frame.payload) {
    transfer_for(member, header)->envelope_passed();
    context_.refund(header);
  } else {
    require(header.stream < kDTypes, "an unknown type");
    const std::uint64_t bytes =
        header.flags & kEager ? header.length : Reader(frame.bytes()).word();
    sender.early.try_emplace(header.call, Envelope{member, bytes, std::move(frame)});
  }
  while (auto next = sender.early.extract(sender.received + 1)) {
    ++sender.received;
    match(std::move(next.mapped()));
  }
}

bool PointToPoint::advance() {
  if (!done_) return false;
  while (done_) {
    if (done_->call->collective() == Collective::kSend) note_sent(*done_);
    buffered_bytes_ -= done_->buffered_bytes;
    const std::shared_ptr<Call> call = std::exchange(done_, done_->next_done)->call;
    transfers_.erase({call->collective(), call->peer, call->number});
    finish(*call);
  }
  return true;
}

void PointToPoint::start_timeout(Call& call) {
  call.timed_index = timed_.size();
  timed_.push_back(&call);
  call.since = Clock::now();
  context_.tracer.began(call);
}

void PointToPoint::stop_timeout(Call& call) {
  if (call.timed_index >= timed_.size() || timed_[call.timed_index] != &call) return;
  timed_.back()->timed_index = call.timed_index;
  timed_[call.timed_index] = timed_.back();
  timed_.pop_back();
  call.since.reset();
  call.timer = Call::Timer::kWaiting;
}

void PointToPoint::finish(Call& call) {
  stop_timeout(call);
  context_.finish(call);
}

bool PointToPoint::has_arrived(std::uint32_t member, std::uint64_t last) const {
  const bool none_partly = transfers_.lower_bound({Collective::kRecv, member, 0}) ==
                           transfers_.upper_bound({Collective::kRecv, member, last});
  const auto peer = peers_.find(member);
  return none_partly && peer != peers_.end() && peer->second.received >= last &&
         peer->second.first_cut_short > last;
}

std::uint64_t PointToPoint::received_from(std::uint32_t member) const {
  auto found = peers_.find(member);
  return found == peers_.end() ? 0 : found->second.received;
}

std::uint64_t PointToPoint::sent_to(std::uint32_t member) const {
  auto found = peers_.find(member);
  return found == peers_.end() ? 0 : found->second.sent;
}

// A small send that is on its way does not need its receiver, unless it is exact.
const Call* PointToPoint::unfinished_send_to(std::uint32_t member) const {
  const auto end = transfers_.lower_bound({Collective::kSend, member + 1, 0});
  for (auto send = transfers_.lower_bound({Collective::kSend, member, 0}); send != end; ++send) {
    const Transfer& transfer = send->second;
    if (transfer.executor || transfer.call->matching.exact()) return transfer.call.get();
  }
  return nullptr;
}

// A receive that is not exact may yet be cancelled, so it counts only while it is waited for.
const Call* PointToPoint::unmatched_receive_from(std::uint32_t member) const {
  for (const Call* call : timed_) {
    const bool unmatched = call->collective() == Collective::kRecv && !call->matched;
    if (unmatched && call->peer == member && !call->matching.one_of_many) return call;
  }
  auto peer = peers_.find(member);
  if (peer == peers_.end() || peer->second.posted == 0) return nullptr;
  auto names_it = [&](const auto& entry) { return std::get<1>(entry.first) == member; };
  return std::ranges::find_if(posted_, names_it)->second.get();
}

// A receive that is matched is never stranded, since a member finishes its sends before it leaves.
const Call* PointToPoint::stranded(const std::map<std::uint32_t, std::uint64_t>& left) const {
  std::size_t drained = 0;  // Members whose messages have all arrived.
  for (const auto& [member, messages] : left) {
    if (const Call* call = unfinished_send_to(member)) return call;
    if (received_from(member) < messages) continue;
    ++drained;
    if (const Call* call = unmatched_receive_from(member)) return call;
  }
  drained += received_from(member_) >= sent_to(member_);
  return drained == ranks_.size() ? unmatched_receive_from(kAnyMember) : nullptr;
}

void PointToPoint::fail(const std::shared_ptr<const Fault>& fault) {
  if (!transfers_.empty()) context_.router.forget(this);
  for (auto& [key, transfer] : transfers_) {
    transfer.executor.reset();
    Call& call = *transfer.call;
    if (call.collective() == Collective::kRecv)
      peers_[call.peer].first_cut_short = std::min(peers_[call.peer].first_cut_short, call.number);
    // As in MPI, a rank may leave without taking a send that has already returned.
    const bool unwanted = transfer.buffered_bytes && fault->cause == Fault::Cause::kLeft &&
                          std::ranges::count(fault->ranks, ranks_[call.peer]);
    if (!unwanted) context_.fail(call, group_, fault);
  }
  while (!posted_.empty()) {
    if (Call& call = *posted_.begin()->second; !call.done) context_.fail(call, group_, fault);
    unpost(posted_.begin());
  }
  transfers_.clear();
  done_ = nullptr;
  buffered_bytes_ = 0;
  timed_.clear();
}

}  // namespace allsum
