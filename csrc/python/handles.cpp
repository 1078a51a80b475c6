#include "python/handles.h"

#include <cmath>

#include "python/gil.h"

namespace nb = nanobind;

namespace allsum {
namespace {

std::string why(const nb::python_error& error) {
  if (error.matches(PyExc_KeyboardInterrupt)) return "it was interrupted";
  return std::string("it raised ") + nb::type_name(error.type()).c_str() + ": " +
         std::string(nb::str(error.value()).c_str()).substr(0, 500);
}

}  // namespace

GroupHandle::GroupHandle(EngineHandle engine, GroupSpec spec, nb::object hooks, double timeout_s)
    : timeout_s(timeout_s), engine_(std::move(engine)), hooks_(std::move(hooks)) {
  group_ = engine_.get().act([&](Dispatcher& core) { return core.open(std::move(spec)); });
}

GroupHandle::~GroupHandle() {
  if (engine_.inherited()) return;  // The engine's own reference keeps the group untouched.
  engine().act([&](Dispatcher& core) {
    core.close(*group_);
    group_.reset();
  });
}

void GroupHandle::close() {
  if (engine_.inherited()) return;
  engine().act([&](Dispatcher& core) { core.close(*group_); });
  release_finished();
}

void GroupHandle::abort(const std::string& reason) {
  engine().act([&](Dispatcher&) { group_->abort(reason); });
}

void GroupHandle::release_finished() {
  // Letting go of an array can run any Python code, so first put the list in order.
  std::vector<std::shared_ptr<PinnedCall>> finished;
  std::erase_if(pending_, [&](const auto& pinned) {
    return pinned->call->done && (finished.push_back(pinned), true);
  });
}

void GroupHandle::fill(PinnedCall& pinned, const Request& request) const {
  Call& call = *pinned.call;
  if (request.collective < 0 || request.collective >= kCollectives || request.dtype < 0 ||
      request.dtype >= kDTypes || request.op < 0 || request.op >= kOps) {
    throw BadCall("unknown collective, type or op");
  }
  call.signature = {Collective(request.collective), DType(request.dtype), Op(request.op),
                    std::uint8_t(request.flags)};
  const bool any = call.collective() == Collective::kRecv && request.root == -1;
  if (!any && (request.root < 0 || request.root >= group_->size())) {
    throw BadCall(std::string(name_of(call.collective())) + ": there is no rank " +
                  std::to_string(request.root) + "; ranks are 0 to " +
                  std::to_string(group_->size() - 1));
  }
  (call.is_message() ? call.peer : call.signature.root) = any ? kAnyMember : request.root;
  call.tag = request.tag;
  if (!request.type_name.empty()) call.type_name = request.type_name;
  call.timeout = from_seconds(request.timeout_s > 0 ? request.timeout_s : timeout_s);

  auto [inputs, outputs] =
      part_counts(call.collective(), request.root == group_->member(), group_->size());
  pinned.pin(request.output, outputs, true, call.outputs);
  if (inputs == outputs && request.input.is(request.output)) {
    call.inputs = call.outputs;
  } else {
    pinned.pin(request.input, inputs, false, call.inputs);
  }
  call.prepare(group_->member(), group_->size());
}

void GroupHandle::plan(const Call& call) {
  const std::uint32_t key = program_key(call);
  if (!engine().look([&](const Dispatcher&) { return group_->claim_program(key); })) return;
  try {
    hooks_.attr("plan")(nb::find(*this), name_of(call.collective()), key >> 8, key);
  } catch (const nb::python_error& error) {
    abort("while planning, " + why(error));
    throw;
  }
}

// A collective is submitted before it is planned, so that a mismatch is found meanwhile.
void GroupHandle::submit(const std::shared_ptr<Call>& call) {
  const bool plans = group_->needs_own_plan(*call);
  if (plans && call->is_message()) plan(*call);
  engine().submit(*group_, call);
  if (plans && !call->is_message()) plan(*call);
}

std::shared_ptr<PinnedCall> GroupHandle::start(const Request& request) {
  auto pinned = std::make_shared<PinnedCall>();
  fill(*pinned, request);
  release_finished();
  submit(pinned->call);
  pending_.push_back(pinned);
  return pinned;
}

std::uint32_t GroupHandle::run(const Request& request) {
  PinnedCall pinned(spare_ ? std::move(spare_) : std::make_shared<Call>());
  fill(pinned, request);
  const bool unplanned =
      group_->needs_own_plan(*pinned.call) && !engine().look([&](const Dispatcher&) {
        return group_->has_claimed(program_key(*pinned.call));
      });
  if (unplanned) submit(pinned.call);
  wait(pinned, INFINITY, !unplanned);
  const std::uint32_t peer = pinned.call->peer;
  if (pinned.call.use_count() == 1) {
    std::atomic_thread_fence(std::memory_order_acquire);  // The engine's thread may have held it.
    spare_ = pinned.call;
    spare_->clear();
  }
  return peer;
}

bool GroupHandle::wait(const PinnedCall& pinned, double seconds, bool fresh) {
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
    abort(why(error));
    throw;
  } catch (const std::exception& error) {
    abort(std::string("it met an error: ") + error.what());
    throw;
  }
  if (!pending_.empty()) release_finished();
  if (!call->fault) return true;
  nb::object exception = error(call->fault);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

nb::object GroupHandle::error(const std::shared_ptr<const Fault>& fault) const {
  return fault ? hooks_.attr("error")(Fault(*fault)) : nb::none();
}

}  // namespace allsum
