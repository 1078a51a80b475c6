// Registers a part of the extension that does not depend on the engine.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace allsum {

// A constant of this type at namespace scope adds `allsum._core.<name>`.
struct Submodule {
  Submodule(const char* name, void (*bind)(nanobind::module_&)) : name(name), bind(bind) {
    all().push_back(this);
  }

  static std::vector<const Submodule*>& all() {
    static std::vector<const Submodule*> submodules;
    return submodules;
  }

  const char* name;
  void (*bind)(nanobind::module_&);
};

}  // namespace allsum
