#include "linalg/truncation.h"

#include <cmath>

namespace allsum::linalg {

// If b were noise, the share of the residual left by fitting more directions would have a beta
// distribution. This is Chernoff's bound on its tail, as if all of A's columns had been added.
bool is_significant(const Run& run, double squares_before, double squares_after) {
  constexpr double kChance = 1e-5;
  if (run.all_rows <= run.x.size() && squares_after <= run.goal) return true;
  const double fitted = std::min(run.x.size(), run.all_rows);
  const double spare = std::max(run.all_rows - fitted, 1.0);
  const double left = squares_after / squares_before, expected = spare / (spare + fitted);
  if (!(left < std::min(expected, 0.5))) return false;
  return spare * std::log(left / expected) + fitted * std::log((1 - left) / (1 - expected)) <
         2 * std::log(kChance);
}

bool Truncation::record(const Step& step) {
  ++steps_;
  a_norm_ = step.a_norm;
  image_ += step.image;
  const double moved = candidate_.x.empty() ? 0 : scaling_.squared_distance(run_.x, candidate_.x);
  if (image_ < cutoff_ * cutoff_ * step.a_norm * moved) {
    if (!met_flat_direction() || is_significant(run_, accepted_.residual, candidate_.residual)) {
      accepted_ = std::move(candidate_);
      used_cutoff_ = cutoff_;
      deadline_ = 2 * steps_ + 20;
      residual_at_deadline_ = accepted_.residual;
    }
    candidate_ = {};
    const double flatness = std::sqrt(image_ / (step.a_norm * moved));
    if (flatness < run_.options.precision) return false;
    cutoff_ = std::max(flatness / 30, run_.options.precision);
  }
  if (step.gradient < std::min(candidate_.gradient, 100 * cutoff_ * cutoff_)) {
    candidate_.x.assign(run_.x.begin(), run_.x.end());
    candidate_.residual = step.residual;
    candidate_.gradient = step.gradient;
    image_ = 0;
  }
  // With more rows than columns, look further only while that keeps halving the residual.
  if (steps_ != deadline_ || run_.all_rows <= run_.x.size()) return true;
  deadline_ *= 2;
  return step.residual < std::exchange(residual_at_deadline_, step.residual) / 2;
}

bool Truncation::roll_back() {
  if (!met_flat_direction()) return false;
  const double least = std::pow(run_.options.precision, 2) * a_norm_;
  const double fall = accepted_.residual - run_.residual_squares();
  const bool resolved = fall >= least * scaling_.squared_distance(run_.x, accepted_.x);
  if (resolved && is_significant(run_, accepted_.residual, run_.residual_squares())) {
    used_cutoff_ = cutoff_;
    return false;
  }
  std::ranges::copy(accepted_.x, run_.x.begin());
  run_.moved(0, accepted_.residual);
  return true;
}

}  // namespace allsum::linalg
