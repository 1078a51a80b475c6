// One worker's choice of rows.
#pragma once

#include <optional>

#include "linalg/solve.h"
#include "linalg/vectors.h"

namespace allsum::linalg {

// Draws among rows `first`, `first + stride` and so on. Only `raise` is for other threads.
class Sampler {
 public:
  // `scales` holds 1 / |a_i|, or 0 for an empty row.
  Sampler(const SolverOptions& options, const Vector& scales, std::size_t first, std::size_t stride,
          std::uint64_t seed);

  // Draws by a residual that other threads may be changing. Nothing, if no row can be drawn.
  std::optional<Row> draw(const double* residuals);
  // The same from a private copy, whose entry for the row goes to `seen`.
  std::optional<Row> draw_from_snapshot(const double* residuals, double& seen);

  // The power rule needs a ceiling on the residual's entries.
  void set_ceiling(double largest);
  void raise(double largest);

 private:
  Row row(std::size_t k) const { return first_ + k * stride_; }
  bool adaptive() const { return rule_ == Method::kPower || rule_ == Method::kGreedy; }
  double weight(double share) const;
  void copy(const double* residuals);
  // These return an index into the worker's own rows.
  std::optional<std::size_t> draw_non_adaptive();
  std::optional<std::size_t> draw_by_rejection(const double* own, std::size_t stride);
  std::optional<std::size_t> draw_from_copy();

  Method rule_;
  double exponent_;
  std::size_t first_, stride_, count_;
  Random random_;
  std::vector<Row> order_;  // The candidates, for every rule but the power rule.
  std::size_t place_ = 0;
  Vector copy_, running_;
  double copy_largest_ = 0;
  alignas(64) double ceiling_ = 0;  // Shared. A late value only biases the draw a little.
};

}  // namespace allsum::linalg
