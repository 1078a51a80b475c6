#include "python/handles.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cmath>

#include "python/gil.h"

namespace nb = nanobind;

namespace allsum {
namespace {

constexpr std::size_t kLongestReason = 500;

std::string shortened(nb::handle value) {
  const nb::object text = nb::str(value).attr("encode")("utf-8", "replace");
  return std::string(nb::cast<nb::bytes>(text).c_str()).substr(0, kLongestReason);
}

// The fault with which `rank` aborts for a reason, an exception or another group's fault.
Fault fault_for(Rank rank, nb::handle cause) {
  if (nb::isinstance<Fault>(cause)) {
    const Fault& fault = nb::cast<const Fault&>(cause);
    return fault.cause == Fault::Cause::kClosed ? aborted(rank, "it closed a communicator") : fault;
  }
  auto is = [&](PyObject* type) { return PyErr_GivenExceptionMatches(cause.ptr(), type); };
  if (!is(PyExc_BaseException)) return aborted(rank, shortened(cause));
  if (is(PyExc_KeyboardInterrupt)) return aborted(rank, "it was interrupted");
  if (is(PyExc_MemoryError)) return fault_from(rank, std::bad_alloc());
  if (int code = 0; is(PyExc_OSError) && nb::try_cast(cause.attr("errno"), code)) {
    Fault fault = fault_from(rank, std::system_error(code, std::generic_category()));
    if (fault.cause == Fault::Cause::kExhausted) return fault;
  }
  return aborted(rank, std::string("it raised ") + nb::type_name(cause.type()).c_str() + ": " +
                           shortened(cause));
}

}  // namespace

Receipt::Receipt(Call& call)
    : peer(call.peer),
      tag(call.tag),
      bytes(call.signature.bytes),
      overflow(std::move(call.overflow)) {}

GroupHandle::GroupHandle(EngineHandle engine, GroupSpec spec, nb::object hooks, double timeout_s)
    : timeout_s(timeout_s), engine_(std::move(engine)), hooks_(std::move(hooks)) {
  group_ = engine_.get().with_lock([&](Dispatcher& core) { return core.open(std::move(spec)); });
}

GroupHandle::~GroupHandle() {
  if (engine_.inherited()) return;  // The engine's own reference keeps the group untouched.
  engine().with_lock([&](Dispatcher& core) {
    if (group_->messages().sending() && !group_->fault()) {  // An earlier fault keeps the blame.
      const Fault fault = aborted(group_->rank(), "it dropped a communicator with a send pending");
      core.context.losses.note_messages(group_->spec().id, fault);
    }
    core.close(*group_);
    group_.reset();
  });
}

void GroupHandle::close() {
  if (engine_.inherited()) return;
  engine().with_lock([&](Dispatcher& core) { core.close(*group_); });
  release_abandoned();
}

void GroupHandle::abort(nb::handle cause) {
  Fault fault = fault_for(group_->rank(), cause);
  engine().with_lock([&](Dispatcher& core) {
    core.context.note_told(group_->spec().id, fault);  // Whoever aborts gives up the messages.
    group_->abort(std::move(fault));
  });
  hooks_.attr("stop_planning")();
}

// Releases the arrays of abandoned calls that have ended. It looks past only one that has not, and
// moves that to the back, so its cost does not depend on how many are pending.
void GroupHandle::release_abandoned() {
  std::list<PinnedCall> ended;  // Freed last, since releasing an array can run any Python code.
  for (bool skipped = false; !abandoned_.empty();) {
    const bool done = abandoned_.front().call->done;
    if (!done && std::exchange(skipped, true)) break;
    auto& target = done ? ended : abandoned_;
    target.splice(target.end(), abandoned_, abandoned_.begin());
  }
}

PendingCall::~PendingCall() {
  if (node_.empty() || !submitted || call().done) return;
  group_->abandoned_.splice(group_->abandoned_.end(), node_);
}

void GroupHandle::fill(PinnedCall& pinned, const CallSpec& spec) const {
  Call& call = *pinned.call;
  call.signature = {spec.collective, spec.type.dtype, spec.op, spec.flags};
  const bool receives = spec.collective == Collective::kRecv;
  const std::optional<std::int64_t> rank = call.is_message() ? spec.peer : spec.root;
  if (rank ? *rank < 0 || *rank >= group_->size() : !receives) {
    throw BadCall(std::string(name_of(spec.collective)) + ": there is no rank " +
                  (rank ? std::to_string(*rank) : "None") + "; ranks are 0 to " +
                  std::to_string(group_->size() - 1) +
                  (receives ? ". Pass None to receive from any rank" : ""));
  }
  (call.is_message() ? call.peer : call.signature.root) = rank.value_or(kAnyMember);
  call.tag = spec.tag;
  call.matching = spec.matching;
  call.patient = patient;
  if (spec.type.name) call.type_name = nb::cast<std::string_view>(spec.type.name);
  if (spec.label) call.label = nb::cast<std::string_view>(spec.label);
  call.timeout = from_seconds(spec.timeout_s > 0 ? spec.timeout_s : timeout_s);

  auto [inputs, outputs] =
      part_counts(spec.collective, spec.root == group_->member(), group_->size());
  pinned.pin(spec.output, outputs, true, call.outputs);
  if (inputs == outputs && spec.input.is(spec.output)) {
    call.inputs = call.outputs;
  } else {
    pinned.pin(spec.input, inputs, false, call.inputs);
  }
  call.rounding = spec.rounding;
  if (spec.errors) pinned.pin(spec.errors, 1, true, call.errors);
  if (receives && !call.matching.exact() && call.outputs[0].bytes() && !call.outputs[0].direct(0)) {
    throw BadCall("recv: a buffer for a message of any length must be contiguous");
  }
  if (spec.shape) {
    const Py_ssize_t axes = PyTuple_Size(spec.shape.ptr());
    if (axes < 0) throw nb::python_error();
    for (Py_ssize_t i = 0; axes > 1 && i < axes; ++i) {
      call.shape.push_back(
          nb::cast<std::ptrdiff_t>(nb::handle(PyTuple_GetItem(spec.shape.ptr(), i))));
    }
  } else if (const auto shape = pinned.first_shape(); shape.size() > 1 && call.reduces()) {
    call.shape.assign(shape.begin(), shape.end());
  }
  call.prepare(group_->member(), group_->size());
}

// Returns false, having done neither, unless this rank has yet to plan for the call. A collective
// is submitted first, so that a mismatch is found while it is planned.
bool GroupHandle::plan_and_submit(const std::shared_ptr<Call>& call) {
  if (!group_->needs_own_plan(*call)) return false;
  const std::uint32_t key = program_key(*call);
  if (!engine().inspect([&](const Dispatcher&) { return group_->claim_program(key); }))
    return false;
  if (!call->is_message()) engine().submit(*group_, call);
  try {
    hooks_.attr("plan")(nb::find(*this), key);
  } catch (const nb::python_error& error) {
    abort(error.value());
    throw;
  }
  if (call->is_message()) engine().submit(*group_, call);
  return true;
}

PendingCall GroupHandle::start(std::shared_ptr<GroupHandle> self, const CallSpec& spec) {
  PendingCall pending(std::move(self));
  GroupHandle& group = pending.group();
  group.fill(pending.pinned(), spec);
  group.release_abandoned();
  const auto& call = pending.pinned().call;
  if (!group.plan_and_submit(call)) group.engine().submit(*group.group_, call);
  pending.submitted = true;
  return pending;
}

Receipt GroupHandle::run(const CallSpec& spec) {
  PinnedCall pinned(spare_ ? std::move(spare_) : std::make_shared<Call>());
  fill(pinned, spec);
  wait(pinned, INFINITY, !plan_and_submit(pinned.call));
  Receipt receipt(*pinned.call);
  if (pinned.call.use_count() == 1) {
    std::atomic_thread_fence(std::memory_order_acquire);  // The engine's thread may have held it.
    spare_ = pinned.call;
    spare_->clear();
  }
  return receipt;
}

bool GroupHandle::await_end(const PinnedCall& pinned, double seconds, bool fresh) {
  Engine& engine = this->engine();
  const auto& call = pinned.call;
  const Time until = std::isinf(seconds) ? Time::max() : Clock::now() + from_seconds(seconds);
  try {
    while (!call->done) {
      const Duration slice = std::isinf(seconds) ? kSlice : std::min(kSlice, until - Clock::now());
      std::optional<Fault> warning;
      {
        WithoutGil released;
        warning = engine.wait(*group_, call, std::exchange(fresh, false), slice);
      }
      if (call->done) break;
      if (warning) hooks_.attr("warn")(*warning);
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (Clock::now() >= until) return false;
    }
  } catch (const nb::python_error& error) {
    abort(error.value());
    throw;
  } catch (const std::exception& error) {
    engine.with_lock([&](Dispatcher&) { group_->abort(fault_from(group_->rank(), error)); });
    if (!call->done) throw;  // It was never submitted.
  }
  if (!abandoned_.empty()) release_abandoned();
  return true;
}

bool GroupHandle::wait(const PinnedCall& pinned, double seconds, bool fresh) {
  if (!await_end(pinned, seconds, fresh)) return false;
  if (!pinned.call->fault) return true;
  nb::object exception = error(*pinned.call->fault);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

nb::object GroupHandle::error(const Fault& fault) const {
  if (!engine_.inherited())
    engine().with_lock([&](Dispatcher& core) { core.context.note_told(group_->spec().id, fault); });
  return hooks_.attr("error")(Fault(fault));
}

}  // namespace allsum
