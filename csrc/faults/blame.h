// Finds whom a late call is really waiting for, from what each rank says that it is doing.
#pragma once

#include <optional>
#include <set>

#include "faults/fault.h"

namespace allsum {

struct GroupStatus {
  std::uint64_t id = 0;
  std::uint64_t made = 0;       // How many collectives the rank has called.
  std::uint64_t awaited = 0;    // The one that it is in, if any...
  std::vector<Rank> members{};  // ...and who must make it too.
  std::vector<Rank> peers{};    // Those that have yet to match one of its messages.
};

using Status = std::vector<GroupStatus>;

void write_status(Writer& out, const Status& status);
Status read_status(Reader& in, Rank size);

// `statuses` is by rank, null where a rank did not answer. `waiter` is the late call, `relays` are
// the ranks that it may depend on, and `routes` are this rank's. Each culprit's side is
// "silent" (it does not answer), "absent" (it is in no call) or "blocked" (calls wait in a circle).
Fault blame(const GroupStatus& waiter, std::span<const Status* const> statuses,
            std::span<const Rank> relays, std::span<const Route> routes);

}  // namespace allsum
