#include "collectives/executor.h"

#include <algorithm>

namespace allsum {
namespace {

// The stream of a parcel, whose offset is the number of streams that it lists.
constexpr std::uint32_t kParcel = UINT32_MAX;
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
  for (const Program::Node& node : program.nodes) add(node);
  open_streams();
  form_parcels();
  for (std::uint32_t i = 0; i < outflows_.size(); ++i) pump(i);
  count_laps();
}

Executor::~Executor() {
  if (!done()) context_.router.forget(this);
  for (const Outflow& out : outflows_) {
    if (out.queued && out.queued_eager)
      context_.unspend_allowance(rank_of(out.edge->route.back()), out.queued_eager);
  }
  context_.pool.repay_credit(borrowed_);
}

void Executor::add(const Program::Node& node) {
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
    outflows_by_stream_.emplace(std::pair(rank_of(edge.route.back()), edge.stream),
                                outflows_.size());
    outflows_.push_back({&edge, index, view, slice.begin, ready ? slice.end : slice.begin, ready});
    remaining_ += slice.end - slice.begin;
  };
  slice.first_child = inflows_.size();
  slice.children = node.children.size();
  slice.own_place = node.own_place;
  slice.divisor = node.parent && !node.completes ? 1 : call_.divisor;
  for (Rank child : node.children) receive(child, true);
  if (node.feeder) receive(*node.feeder, false);

  const bool is_leaf = node.children.empty();
  const bool is_source = is_leaf && !node.parent && !node.feeder;
  if (node.parent) {
    slice.parent = outflows_.size();
    send(*node.parent, is_leaf ? slice.input : nullptr, is_leaf);
  }
  slice.first_follower = outflows_.size();
  slice.followers = node.followers.size();
  for (auto& edge : node.followers) send(edge, is_source ? slice.input : slice.output, is_source);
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

void Executor::form_parcels() {
  const std::size_t limit = parcel_limit(chunk_);
  std::map<std::uint32_t, std::uint32_t> open;  // By bundle.
  for (std::uint32_t i = 0; i < outflows_.size(); ++i) {
    Outflow& out = outflows_[i];
    const std::size_t bytes = slices_[out.slice].end - slices_[out.slice].begin;
    if (out.edge->bundle == 0 || bytes == 0 || bytes > limit) continue;
    auto [found, fresh] = open.try_emplace(out.edge->bundle);
    if (fresh || parcels_[found->second].bytes + bytes > limit) {
      found->second = parcels_.size();
      parcels_.emplace_back();
    }
    out.parcel = found->second;
    parcels_[found->second].outflows.push_back(i);
    parcels_[found->second].bytes += bytes;
  }
  for (const Parcel& parcel : parcels_) {
    if (parcel.outflows.size() == 1) outflows_[parcel.outflows[0]].parcel.reset();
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
  if (header.check != stamp_.check || header.stream >= inflows_.size()) return nullptr;
  Inflow& in = inflows_[header.stream];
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
    header.stream == kParcel ? receive_parcel(frame) : receive_data(std::move(frame));
    return count_laps();
  }
  if (header.kind == Kind::kCredit) return receive_credit(header);
  Inflow* in = inflow_for(header);
  if (header.kind != Kind::kWant || !in || in->granted > 0) return;
  grant(header.stream, slices_[in->slice].end);
}

void Executor::receive_data(Frame frame) {
  const Header& header = frame.header;
  Inflow* in = inflow_for(header);
  if (!in || !expects(*in, header)) return;
  Slice& slice = slices_[in->slice];
  remaining_ -= header.length;
  if (in->partial) {
    in->held.emplace(header.offset, std::move(frame.block));
    return reduce(slice);
  }
  if (frame.payload) slice.output->write(header.offset, header.length, frame.payload);
  const std::size_t end = header.offset + header.length;
  if (header.offset == in->arrived) {
    in->arrived = end;
    while (!in->ahead.empty() && in->ahead.begin()->first == in->arrived) {
      in->arrived = in->ahead.extract(in->ahead.begin()).mapped();
    }
    return publish(slice, in->arrived);
  }
  auto after = in->ahead.upper_bound(header.offset);
  if (after != in->ahead.begin() && std::prev(after)->second == header.offset) {
    std::prev(after)->second = end;
  } else {
    in->ahead.emplace(header.offset, end);
  }
}

void Executor::receive_parcel(const Frame& parcel) {
  const std::size_t count = parcel.header.offset;
  if (count > parcel.header.length / sizeof kParcel) return;
  Bytes rest = parcel.bytes().subspan(count * sizeof kParcel);
  for (std::size_t i = 0; i < count; ++i) {
    Header header = parcel.header;
    std::memcpy(&header.stream, parcel.payload + i * sizeof kParcel, sizeof kParcel);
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
  if (header.check != stamp_.check) return;
  auto [first, last] = outflows_by_stream_.equal_range({header.source, header.stream});
  for (; first != last; ++first) {
    Outflow& out = outflows_[first->second];
    out.credit = std::max<std::size_t>(out.credit, header.offset);
    pump(first->second);
  }
}

void Executor::reduce(Slice& slice) {
  const auto children = std::span(inflows_).subspan(slice.first_child, slice.children);
  auto has_next = [&](const Inflow& in) { return in.held.contains(slice.reduced); };
  while (std::ranges::all_of(children, has_next)) {
    const std::size_t offset = slice.reduced, bytes = std::min(chunk_, slice.end - offset);
    Block packed = slice.input->direct(0) ? Block() : context_.pool.take(bytes);
    operands_.clear();
    for (Inflow& child : children) operands_.push_back(child.held.begin()->second.get());
    operands_.insert(operands_.begin() + slice.own_place,
                     slice.input->contiguous(offset, bytes, packed.get()));
    Block sum = std::move(children[0].held.begin()->second);
    std::byte* direct = slice.parent ? nullptr : slice.output->direct(offset);
    call_.kernel({operands_.data(), operands_.size(), direct ? direct : sum.get(), nullptr, bytes,
                  slice.divisor});
    for (Inflow& child : children) child.held.erase(child.held.begin());
    slice.reduced += bytes;
    if (slice.parent) {
      Outflow& up = outflows_[*slice.parent];
      up.partials.push_back(std::move(sum));
      up.ready = slice.reduced;
      pump(*slice.parent);
    } else {
      if (!direct) slice.output->write(offset, bytes, sum.get());
      slide_windows(slice, slice.reduced);
      publish(slice, slice.reduced);
    }
  }
}

void Executor::count_laps() {
  const std::uint32_t before = lap_;
  while (lap_ + lead_ < kLaps) {
    if (beyond_ == inflows_.size()) {
      ++lap_;
      beyond_ = 0;
      continue;
    }
    const Inflow& in = inflows_[beyond_];
    const Slice& slice = slices_[in.slice];
    if (slice.lap_at(in.partial ? slice.reduced : in.arrived) <= lap_) break;
    ++beyond_;
  }
  for (std::uint32_t i = 0; lap_ > before && i < outflows_.size(); ++i) pump(i);
}

void Executor::publish(const Slice& slice, std::size_t ready) {
  for (std::uint32_t i = slice.first_follower; i < slice.first_follower + slice.followers; ++i) {
    outflows_[i].ready = ready;
    pump(i);
  }
}

bool Executor::may_send(Outflow& out, Header& header) {
  if (out.parcel ? out.credit > 0 : header.offset + header.length <= out.credit) return true;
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
    header.kind = Kind::kWant;
    context_.tell(receiver, header);
  }
  return false;
}

void Executor::pump(std::uint32_t index) {
  Outflow& out = outflows_[index];
  if (out.parcel) return pump_parcel(parcels_[*out.parcel]);
  const Slice& slice = slices_[out.slice];
  const std::size_t bytes = std::min(chunk_, slice.end - out.next);
  if (out.queued || bytes == 0 || out.next + bytes > out.ready) return;
  if (out.paced && slice.lap_at(out.next) > lap_ + lead_) return;
  Frame frame{stamp_};
  Header& header = frame.header;
  header.stream = out.edge->stream;
  header.offset = out.next;
  header.length = bytes;
  if (!may_send(out, header)) return;

  header.due = double(out.next - slice.begin) / double(slice.end - slice.begin) * 0x1p31;
  if (!out.view) {
    frame.hold(std::move(out.partials.front()));
    out.partials.pop_front();
  } else {
    frame.lend(context_.pool, *out.view, out.next, bytes);
  }
  out.next += bytes;
  queue(index, std::move(frame));
}

void Executor::pump_parcel(Parcel& parcel) {
  const std::size_t count = parcel.outflows.size();
  for (; parcel.ready < count; ++parcel.ready) {
    const Outflow& out = outflows_[parcel.outflows[parcel.ready]];
    if (out.ready < slices_[out.slice].end) return;
  }
  if (count == 0) return;
  const std::uint32_t first = parcel.outflows[0];
  Frame frame{stamp_};
  Header& header = frame.header;
  header.stream = outflows_[first].edge->stream;
  header.offset = outflows_[first].next;
  header.length = count * sizeof kParcel + parcel.bytes;
  if (!may_send(outflows_[first], header)) return;

  header.stream = kParcel;
  header.offset = count;
  frame.hold(context_.pool.take(header.length));
  std::byte *streams = frame.block.get(), *data = streams + count * sizeof kParcel;
  for (std::uint32_t index : std::exchange(parcel.outflows, {})) {
    Outflow& out = outflows_[index];
    const std::size_t bytes = out.ready - out.next;
    std::memcpy(streams, &out.edge->stream, sizeof kParcel);
    if (out.view) {
      out.view->read(out.next, bytes, data);
    } else {
      std::memcpy(data, out.partials.front().get(), bytes);
      out.partials.clear();
    }
    out.next = out.ready;
    streams += sizeof kParcel;
    data += bytes;
  }
  remaining_ += count * sizeof kParcel;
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
  pump(index);
}

bool Executor::advance() {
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
