// What Python holds of a group and a call.
#pragma once

#include <nanobind/nanobind.h>

#include "python/buffers.h"
#include "python/engine.h"

namespace allsum {

class GroupHandle {
 public:
  // `hooks` is described in _core.pyi. It must not hold this, or neither would ever be freed.
  GroupHandle(EngineHandle engine, GroupSpec spec, nanobind::object hooks, double timeout_s);
  GroupHandle(const GroupHandle&) = delete;
  ~GroupHandle();

  struct Request {
    int collective, dtype, op;
    std::int64_t root;  // Or the other end of a message; negative for any sender.
    nanobind::handle input, output;
    std::int64_t tag;
    int flags;
    std::string_view type_name;
    double timeout_s;  // Zero for the group's.
  };

  std::uint32_t run(const Request& request);  // Returns a message's other end.
  std::shared_ptr<PinnedCall> start(const Request& request);

  // Returns false after `seconds`. Raises the call's error; an interruption aborts the group.
  bool wait(const PinnedCall& pinned, double seconds, bool fresh = false);
  nanobind::object error(const std::shared_ptr<const Fault>& fault) const;

  void abort(const std::string& reason);
  void close();
  void release_finished();

  Engine& engine() const { return engine_.get(); }
  Group& group() const { return *group_; }

  double timeout_s;

 private:
  void fill(PinnedCall& pinned, const Request& request) const;
  void submit(const std::shared_ptr<Call>& call);
  void plan(const Call& call);

  EngineHandle engine_;
  std::shared_ptr<Group> group_;
  nanobind::object hooks_;
  std::shared_ptr<Call> spare_;  // A blank call, which saves the next one its allocations.
  std::vector<std::shared_ptr<PinnedCall>> pending_;  // Their callers may have let go of them.
};

struct CallHandle {
  std::shared_ptr<PinnedCall> pinned;
  std::shared_ptr<GroupHandle> group;
};

}  // namespace allsum
