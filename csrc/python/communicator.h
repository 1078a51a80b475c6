// The base of `Communicator`. It makes all calls, and has the methods that take a single array:
// in Python, those would cost a third more for a few bytes.
#pragma once

#include "python/handles.h"

namespace allsum {

void bind_communicator(nanobind::module_& module);

}  // namespace allsum
