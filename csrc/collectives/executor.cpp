// How a program becomes streams, and how their credit and progress are kept.
#include "collectives/executor.h"

#include <algorithm>

namespace allsum {
namespace {

constexpr std::size_t kCopyBytes = 256 << 10;
constexpr std::size_t kMostCopies = 4;  // With more tasks waiting, copies would delay additions.

// Where chunks are added, all members get the same figure, since their signatures agree.
std::size_t size_of(const Call& call) { return std::max<std::size_t>(call.bytes(), 1); }

}  // namespace

Executor::Executor(Context& context, const Program& program, const Call& call, const Header& stamp)
    : context_(context),
      call_(call),
      stamp_(stamp),
      eager_(!call.is_message()),
      lead_(program.chunks.lead_for(size_of(call))),
      shrink_(shrink_factor(call.signature.dtype, call.rounding)),
      policy_(program.slow_bytes_per_s, context.cores, call.signature.dtype, shrink_,
              size_of(call)) {
  // A block of rounded values is the same stretch of the array, whatever the plan.
  const DType dtype = call.signature.dtype;
  const std::size_t grain = shrink_ > 1 ? kBlockValues * coded_width(dtype) : size_of(dtype);
  const std::size_t call_bytes = size_of(call);
  slices_.reserve(program.nodes.size());
  for (const Program::Node& node : program.nodes) {
    const std::size_t bytes = node.input ? call.inputs[*node.input].bytes() : 0;
    if (node.from_bytes <= bytes && bytes < node.below_bytes)
      add_slice(node, grain, program.chunks.chunk_for(call_bytes, node.chunk_scale));
  }
  form_batches(coalesce_limit(program.chunks.chunk_for(call_bytes)));
}

void Executor::start() {
  for (const Outflow& out : outflows_) {
    Flow& flow = *out.flow;
    if (flow.is_input && flow.coding == Coding::kNone) flow.ready = Frontier(flow.slice->end);
  }
  open_streams();
  for (std::uint32_t i = 0; i < outflows_.size(); ++i) try_send(i);
  update_progress();
}

Executor::~Executor() {
  if (tasks_ > 0) context_.tasks.cancel(this);
  if (owner == this && !done()) context_.router.forget(this);
  context_.router.release(this);
  for (const Outflow& out : outflows_) {
    if (out.queued && out.queued_eager)
      context_.unspend_allowance(rank_of(out.edge->route.back()), out.queued_eager);
  }
  context_.pool.repay_credit(borrowed_);
}

void Executor::add_slice(const Program::Node& node, std::size_t grain, std::size_t chunk) {
  Slice& slice = slices_.emplace_back();
  slice.input = node.input ? &call_.inputs[*node.input] : nullptr;
  slice.output = node.output ? &call_.outputs[*node.output] : nullptr;
  const std::size_t bytes = (slice.input ? slice.input : slice.output)->bytes();
  std::tie(slice.begin, slice.end) = node.bounds(bytes, grain);
  slice.copied = slice.begin;
  slice.chunk = chunk;
  slice.input_position = node.input_position;
  slice.completes = !node.reduce_parent || node.completes;

  auto flow_of = [&](const View* view, bool is_input, Coding coding) {
    if (coding == Coding::kLossless && !policy_.enabled()) coding = Coding::kNone;
    return Flow{.slice = &slice,
                .view = is_input ? slice.input : view,
                .is_input = is_input,
                .coding = coding,
                .started = slice.begin,
                .ready = Frontier(slice.begin)};
  };
  const bool is_leaf = node.reduce_children.empty();
  const bool is_source = is_leaf && !node.reduce_parent && !node.bcast_parent;
  slice.sum = flow_of(nullptr, is_leaf, node.sum_coding);
  slice.result = flow_of(slice.output, is_source, node.result_coding);
  for (Rank child : node.reduce_children)
    add_inflow(node.reduce_parent ? slice.sum : slice.result, child, true);
  if (node.bcast_parent) add_inflow(slice.result, *node.bcast_parent, false);
  if (node.reduce_parent) add_outflow(slice.sum, *node.reduce_parent);
  for (auto& edge : node.bcast_children) add_outflow(slice.result, edge);
  if (is_source && slice.output && *slice.output != *slice.input && slice.begin < slice.end) {
    to_copy_.push_back(&slice);
    remaining_ += slice.end - slice.begin;
  }
}

void Executor::add_inflow(Flow& flow, Rank source, bool partial) {
  if (flow.inflows++ == 0) flow.first_inflow = inflows_.size();
  inflows_.push_back({source, &flow, partial, Frontier(flow.slice->begin)});
  remaining_ += flow.slice->end - flow.slice->begin;
}

void Executor::add_outflow(Flow& flow, const Program::Edge& edge) {
  if (flow.outflows++ == 0) flow.first_outflow = outflows_.size();
  outflows_by_stream_.emplace(std::pair(rank_of(edge.route.back()), edge.index), outflows_.size());
  outflows_.push_back({&edge, &flow, flow.slice->begin});
  remaining_ += flow.slice->end - flow.slice->begin;
}

// Coalesced frames are plain, so a flow that is to be rounded joins none.
void Executor::form_batches(std::size_t limit) {
  std::map<std::uint32_t, std::uint32_t> open;  // By the edges' batch.
  for (std::uint32_t i = 0; i < outflows_.size(); ++i) {
    Outflow& out = outflows_[i];
    const std::size_t bytes = out.flow->slice->end - out.flow->slice->begin;
    if (out.edge->batch == 0 || bytes == 0 || bytes > std::min(limit, out.flow->slice->chunk))
      continue;
    if (out.flow->coding == Coding::kLossy) continue;
    auto [found, fresh] = open.try_emplace(out.edge->batch);
    if (fresh || batches_[found->second].bytes + bytes > limit) {
      found->second = batches_.size();
      batches_.emplace_back();
    }
    out.batch = found->second;
    batches_[found->second].outflows.push_back(i);
    batches_[found->second].bytes += bytes;
  }
  for (Outflow& out : outflows_) {
    if (out.batch && batches_[*out.batch].outflows.size() == 1) out.batch.reset();
    if (out.batch) out.flow->coding = Coding::kNone;
  }
}

void Executor::open_streams() {
  auto length = [](const Inflow& in) { return in.flow->slice->end - in.flow->slice->begin; };
  auto needs_scratch = [](const Inflow& in) { return in.partial || in.flow->keeps_chunks(); };
  std::size_t wanted = 0;
  for (const Inflow& in : inflows_) wanted += needs_scratch(in) ? length(in) : 0;
  borrowed_ = context_.pool.borrow_credit(wanted);
  for (std::uint32_t stream = 0; stream < inflows_.size(); ++stream) {
    Inflow& in = inflows_[stream];
    if (length(in) == 0) continue;
    in.window = length(in);
    if (needs_scratch(in) && borrowed_ < wanted) {
      auto share =
          static_cast<std::size_t>(double(length(in)) * double(borrowed_) / double(wanted));
      in.window = std::max(share, 2 * in.flow->slice->chunk);
    }
    // A short stream usually arrives on the eager allowance, and then credit would be wasted.
    if (!eager_ || length(in) > kEagerBytes) grant(stream, in.flow->slice->begin + in.window);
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

void Executor::slide_windows(const Flow& flow, std::size_t consumed) {
  for (std::uint32_t i = flow.first_inflow; i < flow.first_inflow + flow.inflows; ++i) {
    const Inflow& in = inflows_[i];
    if (in.granted == 0 || in.granted >= flow.slice->end) continue;
    if (consumed + in.window >= in.granted + in.window / 4) grant(i, consumed + in.window);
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
    const std::size_t reached = in.partial ? in.flow->started : in.arrived.reached();
    if (in.flow->slice->progress_at(reached) <= progress_) break;
    ++past_;
  }
  for (std::uint32_t i = 0; progress_ > before && i < outflows_.size(); ++i) try_send(i);
}

bool Executor::copy_locally() {
  struct Copy {
    Executor& executor;
    const Slice& slice;
    std::size_t offset, bytes;

    void work() { slice.input->copy_to(*slice.output, offset, bytes); }
    void done() {
      --executor.tasks_;
      executor.remaining_ -= bytes;
    }
  };
  if (to_copy_.empty() || tasks_ >= kMostCopies) return false;
  Slice& slice = *to_copy_.back();
  const Copy copy{*this, slice, slice.copied, std::min(kCopyBytes, slice.end - slice.copied)};
  slice.copied += copy.bytes;
  if (slice.copied == slice.end) to_copy_.pop_back();
  ++tasks_;
  context_.tasks.run(this, copy.bytes, copy);
  return true;
}

}  // namespace allsum
