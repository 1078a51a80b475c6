#include "collectives/algorithm.h"

#include "collectives/consistency_check.h"
#include "collectives/planned_collective.h"
#include "collectives/shm/shm_collective.h"

namespace allsum {

std::vector<std::unique_ptr<Algorithm>> make_algorithms(const GroupInfo& group) {
  std::vector<std::unique_ptr<Algorithm>> algorithms;
  // Add new ones here. Those below take every call that is left, and compare all signatures.
  if (group.schedule) {
    algorithms.push_back(std::make_unique<ConsistencyCheck>(group));
    algorithms.push_back(std::make_unique<PlannedCollective>(group));
  } else {
    algorithms.push_back(std::make_unique<ShmCollective>(group));
  }
  return algorithms;
}

}  // namespace allsum
