// Makes a `Communicator`'s calls. In Python, this step would cost a third of a small call.
#pragma once

#include "python/handles.h"

namespace allsum {

void bind_caller(nanobind::module_& module);

}  // namespace allsum
