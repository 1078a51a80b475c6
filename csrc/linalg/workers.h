// Workers that choose rows and step without locks, on real threads or in a model of their delays.
// After Coleman, "Adaptive Row Selection Meets Asynchrony in Randomized Kaczmarz".
//
// Here rows count as scaled to length 1, and r is the residual of those. The adaptive rules keep r
// up to date, by subtracting a row of their Gram matrix Q with each step. During a round x and r
// are touched only through relaxed atomics; between rounds they belong to the caller.
#pragma once

#include <atomic>

#include "linalg/run.h"
#include "linalg/sampler.h"

namespace allsum::linalg {

class Workers {
 public:
  Workers(Run& run, std::size_t count);

  // Squared norms: of r, and of the caller's unscaled residual.
  struct Norms {
    double unit = 0, unscaled = 0;
  };

  // Takes about so many steps. If r is not kept, the norms are estimates from the steps' errors.
  Norms take_round(std::size_t steps);
  Norms recompute();  // r from x, by a pass over A.
  void discard_steps_in_flight() { tick_ = 0; }

  std::uint64_t steps_taken() const { return applied_; }
  void describe(Outcome& outcome) const;  // Adds the staleness and the coupling.

 private:
  struct Worker {
    Sampler sampler;
    Vector spread = {}, gram_row = {};  // For a row of Q that is not stored.
    Norms errors = {};
    std::uint64_t total_staleness = 0, max_staleness = 0;
  };

  // A simulated step that has not landed.
  struct PendingStep {
    std::optional<Row> row;
    double error = 0;
    std::uint64_t read_at = 0;
  };

  void work(Worker& worker, std::size_t steps);
  void simulate(std::size_t steps);
  void apply(Worker& worker, Row row, double error, std::uint64_t read_at);
  double subtract_gram_row(Worker& worker, Row row, double factor);
  Norms residual_norms();
  double coupling() const;

  Run& run_;
  const bool shared_;
  std::size_t steps_per_check_;
  Vector scales_, residuals_;  // 1 / |a_i|, or 0 for an empty row; and r.
  std::vector<Worker> workers_;
  std::vector<PendingStep> pending_;
  std::uint64_t tick_ = 0;
  alignas(64) std::atomic<std::uint64_t> applied_ = 0;  // Counts steps; publishes nothing.
};

}  // namespace allsum::linalg
