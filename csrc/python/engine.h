// What Python holds of an engine.
#pragma once

#include <nanobind/nanobind.h>

#include "engine/engine.h"

namespace allsum {

// In a forked child the engine's threads and files are gone: it is neither used nor destroyed.
class EngineHandle {
 public:
  explicit EngineHandle(const Engine::Options& options);
  Engine& get() const;  // Throws BadCall in a forked child.
  bool inherited() const { return engine_->inherited(); }

 private:
  std::shared_ptr<Engine> engine_;
};

void bind_engine(nanobind::module_& module);

}  // namespace allsum
