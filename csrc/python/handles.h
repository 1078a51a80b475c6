// The Python objects for a group and for a pending call. Use them only with the GIL held.
#pragma once

#include <nanobind/nanobind.h>

#include <list>

#include "python/buffers.h"
#include "python/call_spec.h"
#include "python/engine.h"

namespace allsum {

class PendingCall;

// What a finished receive says of its message.
struct Receipt {
  Receipt() = default;
  explicit Receipt(Call& call);  // Takes the call's overflow.

  std::uint32_t peer = 0;
  std::int64_t tag = 0;
  std::uint64_t bytes = 0;
  std::unique_ptr<std::byte[]> overflow;
};

class GroupHandle {
 public:
  // `hooks` is described in _core/__init__.pyi. It must not refer to this handle: the garbage
  // collector could not break that cycle.
  GroupHandle(EngineHandle engine, GroupSpec spec, nanobind::object hooks, double timeout_s);
  GroupHandle(const GroupHandle&) = delete;
  ~GroupHandle();

  Receipt run(const CallSpec& spec);
  static PendingCall start(std::shared_ptr<GroupHandle> self, const CallSpec& spec);

  // Returns false after `seconds`. An interruption aborts the group.
  // A `fresh` call is submitted first, under the same lock.
  bool await_end(const PinnedCall& pinned, double seconds, bool fresh = false);
  bool wait(const PinnedCall& pinned, double seconds, bool fresh = false);  // Raises if it failed.
  nanobind::object error(const Fault& fault) const;  // For the user, who then counts as told.

  void abort(nanobind::handle cause);  // A reason, an exception or a Fault.
  void close();

  Engine& engine() const { return engine_.get(); }
  Group& group() const { return *group_; }

  double timeout_s;
  bool patient = false;  // For the calls made afterwards. See Call::patient.

 private:
  friend PendingCall;

  void fill(PinnedCall& pinned, const CallSpec& spec) const;
  bool plan_and_submit(const std::shared_ptr<Call>& call);
  void release_abandoned();

  EngineHandle engine_;
  std::shared_ptr<Group> group_;
  nanobind::object hooks_;
  std::shared_ptr<Call> spare_;      // A blank call, reused so that `run` does not allocate.
  std::list<PinnedCall> abandoned_;  // Calls that were still running when Python dropped them.
};

class PendingCall {
 public:
  explicit PendingCall(std::shared_ptr<GroupHandle> group) : group_(std::move(group)), node_(1) {}
  PendingCall(PendingCall&&) = default;
  ~PendingCall();

  GroupHandle& group() const { return *group_; }
  PinnedCall& pinned() { return node_.front(); }
  const Call& call() const { return *node_.front().call; }

  bool submitted = false;

 private:
  std::shared_ptr<GroupHandle> group_;
  std::list<PinnedCall> node_;  // One entry, so the destructor can hand it on without allocating.
};

void bind_communicator(nanobind::module_& module);

}  // namespace allsum
