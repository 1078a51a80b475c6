#include "collectives/executor.h"

#include <algorithm>

namespace allsum {
namespace {

// Marks a coalesced frame, whose offset is the number of streams that it lists.
constexpr std::uint32_t kCoalesced = UINT32_MAX;
constexpr std::size_t kCopyBytes = 256 << 10;

std::size_t share_of(std::size_t count, std::uint64_t share) {
  return static_cast<std::size_t>(static_cast<unsigned __int128>(count) * share / Program::kWhole);
}

// Where chunks are added, all members get the same figure, since their signatures agree.
std::size_t size_of(const Call& call) {
  auto total = [](const std::vector<View>& parts) {
    std::size_t bytes = 0;
    for (const View& part : parts) bytes += part.bytes();
    return bytes;
  };
  return std::max({total(call.inputs), total(call.outputs), std::size_t{1}});
}

}  // namespace

Executor::Executor(Context& context, const Program& program, const Call& call, const Header& stamp)
    : context_(context),
      call_(call),
      stamp_(stamp),
      eager_(!call.is_message()),
      chunk_(program.chunks.chunk_for(size_of(call))),
      lead_(program.chunks.lead_for(size_of(call))) {
  for (const Program::Node& node : program.nodes) add_slice(node);
  form_batches();
}

void Executor::start() {
  open_streams();
  for (std::uint32_t i = 0; i < outflows_.size(); ++i) try_send(i);
  update_progress();
}

Executor::~Executor() {
  if (owner == this && !done()) context_.router.forget(this);
  for (const Outflow& out : outflows_) {
    if (out.queued && out.queued_eager)
      context_.unspend_allowance(rank_of(out.edge->route.back()), out.queued_eager);
  }
  context_.pool.repay_credit(borrowed_);
}

void Executor::add_slice(const Program::Node& node) {
  const auto index = static_cast<std::uint32_t>(slices_.size());
  Slice& slice = slices_.emplace_back();
  slice.input = node.input ? &call_.inputs[*node.input] : nullptr;
  slice.output = node.output ? &call_.outputs[*node.output] : nullptr;
  const std::size_t item = size_of(call_.signature.dtype);
  const std::size_t count = (slice.input ? slice.input : slice.output)->bytes() / item;
  slice.begin = slice.reduced = share_of(count, node.from) * item;
  slice.end = share_of(count, node.to) * item;

  auto receive = [&](Rank source, bool partial) {
    inflows_.push_back({source, index, partial, slice.begin});
    remaining_ += slice.end - slice.begin;
  };
  auto send = [&](const Program::Edge& edge, const View* view, bool ready) {
    outflows_by_stream_.emplace(std::pair(rank_of(edge.route.back()), edge.index),
                                outflows_.size());
    outflows_.push_back({&edge, index, view, slice.begin, ready ? slice.end : slice.begin, ready});
    remaining_ += slice.end - slice.begin;
  };
  slice.first_child = inflows_.size();
  slice.children = node.reduce_children.size();
  slice.input_position = node.input_position;
  slice.completes = !node.reduce_parent || node.completes;
  for (Rank child : node.reduce_children) receive(child, true);
  if (node.bcast_parent) receive(*node.bcast_parent, false);

  const bool is_leaf = node.reduce_children.empty();
  const bool is_source = is_leaf && !node.reduce_parent && !node.bcast_parent;
  if (node.reduce_parent) {
    slice.parent = outflows_.size();
    send(*node.reduce_parent, is_leaf ? slice.input : nullptr, is_leaf);
  }
  slice.first_bcast = outflows_.size();
  slice.bcast_children = node.bcast_children.size();
  for (auto& edge : node.bcast_children)
    send(edge, is_source ? slice.input : slice.output, is_source);
  if (is_source && slice.output && *slice.output != *slice.input && slice.begin < slice.end) {
    to_copy_.push_back(index);
    remaining_ += slice.end - slice.begin;
  }
}

void Executor::open_streams() {
  auto length = [&](const Inflow& in) { return slices_[in.slice].end - slices_[in.slice].begin; };
  std::size_t wanted = 0;
  for (const Inflow& in : inflows_) wanted += in.partial ? length(in) : 0;
  borrowed_ = context_.pool.borrow_credit(wanted);
  for (std::uint32_t stream = 0; stream < inflows_.size(); ++stream) {
    Inflow& in = inflows_[stream];
    if (length(in) == 0) continue;
    in.window = length(in);
    if (in.partial && borrowed_ < wanted) {
      auto share =
          static_cast<std::size_t>(double(length(in)) * double(borrowed_) / double(wanted));
      in.window = std::max(share, 2 * chunk_);
    }
    // A short stream usually arrives on the eager allowance, and then credit would be wasted.
    if (!eager_ || length(in) > kEagerBytes) grant(stream, slices_[in.slice].begin + in.window);
  }
}

void Executor::form_batches() {
  const std::size_t limit = coalesce_limit(chunk_);
  std::map<std::uint32_t, std::uint32_t> open;  // By the edges' batch.
  for (std::uint32_t i = 0; i < outflows_.size(); ++i) {
    Outflow& out = outflows_[i];
    const std::size_t bytes = slices_[out.slice].end - slices_[out.slice].begin;
    if (out.edge->batch == 0 || bytes == 0 || bytes > limit) continue;
    auto [found, fresh] = open.try_emplace(out.edge->batch);
    if (fresh || batches_[found->second].bytes + bytes > limit) {
      found->second = batches_.size();
      batches_.emplace_back();
    }
    out.batch = found->second;
    batches_[found->second].outflows.push_back(i);
    batches_[found->second].bytes += bytes;
  }
  for (const Batch& batch : batches_) {
    if (batch.outflows.size() == 1) outflows_[batch.outflows[0]].batch.reset();
  }
}

void Executor::grant(std::uint32_t stream, std::size_t limit) {
  Inflow& in = inflows_[stream];
  in.granted = limit;
  Header header = stamp_;
  header.kind = Kind::kCredit;
  header.stream = stream;
  header.offset = limit;
  context_.tell(in.source, header);
}

void Executor::slide_windows(const Slice& slice, std::size_t consumed) {
  for (std::uint32_t i = slice.first_child; i < slice.first_child + slice.children; ++i) {
    const Inflow& in = inflows_[i];
    if (in.granted == 0 || in.granted >= slice.end) continue;
    if (consumed + in.window >= in.granted + in.window / 4) grant(i, consumed + in.window);
  }
}

Executor::Inflow* Executor::inflow_for(const Header& header) {
  const std::uint32_t stream = ScaledStream::unpack(header.stream).stream;
  if (header.signature_hash != stamp_.signature_hash || stream >= inflows_.size()) return nullptr;
  Inflow& in = inflows_[stream];
  return in.source == header.source ? &in : nullptr;
}

bool Executor::expects(const Inflow& in, const Header& header) const {
  const Slice& slice = slices_[in.slice];
  const std::size_t offset = header.offset;
  if (offset >= slice.end || header.length == 0 || header.length > slice.end - offset) return false;
  if (in.partial) {
    return offset >= slice.reduced && (offset - slice.begin) % chunk_ == 0 &&
           header.length == std::min(chunk_, slice.end - offset) && !in.held.contains(offset);
  }
  auto after = in.ahead.upper_bound(offset);
  if (after != in.ahead.end() && after->first < offset + header.length) return false;
  return offset >= (after == in.ahead.begin() ? in.arrived : std::prev(after)->second);
}

Placement Executor::place(const Header& header) {
  Inflow* in = inflow_for(header);
  if (!in || in->partial || !expects(*in, header)) return {};
  std::byte* address = slices_[in->slice].output->direct(header.offset);
  return {address, address ? this : nullptr};
}

void Executor::receive(Frame frame) {
  const Header& header = frame.header;
  if (header.kind == Kind::kData) {
    header.stream == kCoalesced ? receive_batch(frame) : receive_data(std::move(frame));
    return update_progress();
  }
  if (header.kind == Kind::kCredit) return receive_credit(header);
  Inflow* in = inflow_for(header);
  if (header.kind != Kind::kCreditRequest || !in || in->granted > 0) return;
  grant(in - inflows_.data(), slices_[in->slice].end);
}

void Executor::receive_data(Frame frame) {
  const Header& header = frame.header;
  Inflow* in = inflow_for(header);
  if (!in || !expects(*in, header)) return;
  Slice& slice = slices_[in->slice];
  remaining_ -= header.length;
  if (in->partial) {
    const std::uint8_t scale = ScaledStream::unpack(header.stream).scale;
    in->held.emplace(header.offset, PartialSum{std::move(frame.block), scale});
    return reduce(slice);
  }
  if (frame.payload) slice.output->write(header.offset, header.length, frame.payload);
  const std::size_t end = header.offset + header.length;
  if (header.offset != in->arrived) return void(in->ahead.emplace(header.offset, end));
  in->arrived = end;
  while (auto next = in->ahead.extract(in->arrived)) in->arrived = next.mapped();
  publish(slice, in->arrived);
}

void Executor::receive_batch(const Frame& batch) {
  const std::size_t count = batch.header.offset;
  if (count > batch.header.length / sizeof kCoalesced) return;
  Bytes rest = batch.bytes().subspan(count * sizeof kCoalesced);
  for (std::size_t i = 0; i < count; ++i) {
    Header header = batch.header;
    std::memcpy(&header.stream, batch.payload + i * sizeof kCoalesced, sizeof kCoalesced);
    const Inflow* in = inflow_for(header);
    if (!in) return;
    const Slice& slice = slices_[in->slice];
    const std::size_t bytes = slice.end - slice.begin;
    if (bytes > rest.size()) return;
    header.offset = slice.begin;
    receive_data(make_frame(context_.pool, header, rest.first(bytes)));
    rest = rest.subspan(bytes);
  }
}

void Executor::receive_credit(const Header& header) {
  if (header.signature_hash != stamp_.signature_hash) return;
  auto [first, last] = outflows_by_stream_.equal_range({header.source, header.stream});
  for (; first != last; ++first) {
    Outflow& out = outflows_[first->second];
    out.credit = std::max<std::size_t>(out.credit, header.offset);
    try_send(first->second);
  }
}

void Executor::reduce(Slice& slice) {
  const auto children = std::span(inflows_).subspan(slice.first_child, slice.children);
  auto has_next = [&](const Inflow& in) { return in.held.contains(slice.reduced); };
  while (std::ranges::all_of(children, has_next)) {
    const std::size_t offset = slice.reduced, bytes = std::min(chunk_, slice.end - offset);
    Block packed = slice.input->direct(0) ? Block() : context_.pool.take(bytes);
    operands_.clear();
    scales_.clear();
    for (Inflow& child : children) {
      operands_.push_back(child.held.begin()->second.block.get());
      scales_.push_back(child.held.begin()->second.scale);
    }
    operands_.insert(operands_.begin() + slice.input_position,
                     slice.input->contiguous(offset, bytes, packed.get()));
    scales_.insert(scales_.begin() + slice.input_position, 0);
    PartialSum sum{std::move(children[0].held.begin()->second.block), 0};
    std::byte* direct = slice.parent ? nullptr : slice.output->direct(offset);
    call_.kernel({operands_.data(), operands_.size(), direct ? direct : sum.block.get(), nullptr,
                  bytes, slice.completes ? call_.divisor : 1, scales_.data(),
                  slice.completes ? nullptr : &sum.scale});
    for (Inflow& child : children) child.held.erase(child.held.begin());
    slice.reduced += bytes;
    if (slice.parent) {
      Outflow& up = outflows_[*slice.parent];
      up.partials.push_back(std::move(sum));
      up.ready = slice.reduced;
      try_send(*slice.parent);
    } else {
      if (!direct) slice.output->write(offset, bytes, sum.block.get());
      slide_windows(slice, slice.reduced);
      publish(slice, slice.reduced);
    }
  }
}

void Executor::update_progress() {
  const std::uint32_t before = progress_;
  while (progress_ + lead_ < kProgressSteps) {
    if (past_ == inflows_.size()) {
      ++progress_;
      past_ = 0;
      continue;
    }
    const Inflow& in = inflows_[past_];
    const Slice& slice = slices_[in.slice];
    if (slice.progress_at(in.partial ? slice.reduced : in.arrived) <= progress_) break;
    ++past_;
  }
  for (std::uint32_t i = 0; progress_ > before && i < outflows_.size(); ++i) try_send(i);
}

void Executor::publish(const Slice& slice, std::size_t ready) {
  for (std::uint32_t i = slice.first_bcast; i < slice.first_bcast + slice.bcast_children; ++i) {
    outflows_[i].ready = ready;
    try_send(i);
  }
}

bool Executor::may_send(Outflow& out, Header& header) {
  if (out.batch ? out.credit > 0 : header.offset + header.length <= out.credit) return true;
  if (out.credit > 0 || !eager_ || out.asked) return false;
  const Slice& slice = slices_[out.slice];
  const Rank receiver = rank_of(out.edge->route.back());
  if (header.offset - slice.begin < kEagerBytes &&
      context_.spend_allowance(receiver, header.length)) {
    header.flags |= kEager;
    return true;
  }
  if (slice.end - slice.begin <= kEagerBytes) {
    out.asked = true;
    header.kind = Kind::kCreditRequest;
    context_.tell(receiver, header);
  }
  return false;
}

void Executor::try_send(std::uint32_t index) {
  Outflow& out = outflows_[index];
  if (out.batch) return send_batch(batches_[*out.batch]);
  const Slice& slice = slices_[out.slice];
  const std::size_t bytes = std::min(chunk_, slice.end - out.next);
  if (out.queued || bytes == 0 || out.next + bytes > out.ready) return;
  if (out.paced && slice.progress_at(out.next) > progress_ + lead_) return;
  Frame frame{stamp_};
  Header& header = frame.header;
  header.stream = out.edge->index;
  header.offset = out.next;
  header.length = bytes;
  if (!may_send(out, header)) return;

  header.priority = double(out.next - slice.begin) / double(slice.end - slice.begin) * 0x1p31;
  if (!out.view) {
    header.stream = ScaledStream{out.edge->index, out.partials.front().scale}.pack();
    frame.hold(std::move(out.partials.front().block));
    out.partials.pop_front();
  } else {
    frame.lend(context_.pool, *out.view, out.next, bytes);
  }
  out.next += bytes;
  queue(index, std::move(frame));
}

void Executor::send_batch(Batch& batch) {
  const std::size_t count = batch.outflows.size();
  for (; batch.ready < count; ++batch.ready) {
    const Outflow& out = outflows_[batch.outflows[batch.ready]];
    if (out.ready < slices_[out.slice].end) return;
  }
  if (count == 0) return;
  const std::uint32_t first = batch.outflows[0];
  Frame frame{stamp_};
  Header& header = frame.header;
  header.stream = outflows_[first].edge->index;
  header.offset = outflows_[first].next;
  header.length = count * sizeof kCoalesced + batch.bytes;
  if (!may_send(outflows_[first], header)) return;

  header.stream = kCoalesced;
  header.offset = count;
  frame.hold(context_.pool.take(header.length));
  std::byte *streams = frame.block.get(), *data = streams + count * sizeof kCoalesced;
  for (std::uint32_t index : std::exchange(batch.outflows, {})) {
    Outflow& out = outflows_[index];
    const std::size_t bytes = out.ready - out.next;
    const ScaledStream stream{out.edge->index, out.view ? 0u : out.partials.front().scale};
    std::memcpy(streams, &stream, sizeof kCoalesced);
    if (out.view) {
      out.view->read(out.next, bytes, data);
    } else {
      std::memcpy(data, out.partials.front().block.get(), bytes);
      out.partials.clear();
    }
    out.next = out.ready;
    streams += sizeof kCoalesced;
    data += bytes;
  }
  remaining_ += count * sizeof kCoalesced;
  queue(first, std::move(frame));
}

void Executor::queue(std::uint32_t index, Frame frame) {
  Outflow& out = outflows_[index];
  frame.client = this;
  frame.token = index;
  out.queued = true;
  out.queued_eager = frame.header.flags & kEager ? frame.header.length : 0;
  context_.router.send(out.edge->route, std::move(frame));
}

void Executor::frame_picked(std::uint32_t index) {
  Outflow& out = outflows_[index];
  out.queued = false;
  if (!out.view) slide_windows(slices_[out.slice], out.next);
  try_send(index);
}

void Executor::frame_written(std::uint32_t, const Header& header) {
  remaining_ -= header.length;
  if (done() && on_written) on_written();
}

bool Executor::copy_locally() {
  if (to_copy_.empty()) return false;
  Slice& slice = slices_[to_copy_.back()];
  const std::size_t bytes = std::min(kCopyBytes, slice.end - slice.reduced);
  slice.input->copy_to(*slice.output, slice.reduced, bytes);
  slice.reduced += bytes;
  remaining_ -= bytes;
  if (slice.reduced == slice.end) to_copy_.pop_back();
  return true;
}

}  // namespace allsum
