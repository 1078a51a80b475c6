#include "collectives/algorithm.h"

#include "collectives/consistency_check.h"
#include "collectives/planned_collective.h"
#include "collectives/shm/shm_collective.h"

namespace allsum {

// The first in each list compares signatures, so it must take part in every call.
std::vector<std::unique_ptr<Algorithm>> make_algorithms(const GroupInfo& group) {
  std::vector<std::unique_ptr<Algorithm>> algorithms;
  if (group.schedule) {
    algorithms.push_back(std::make_unique<ConsistencyCheck>(group));
    algorithms.push_back(std::make_unique<PlannedCollective>(group));
  } else {
    algorithms.push_back(std::make_unique<ShmCollective>(group));
  }
  return algorithms;
}

}  // namespace allsum
