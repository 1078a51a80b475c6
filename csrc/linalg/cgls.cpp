// Conjugate gradients for least squares, within bounds if there are any.
//
// An iteration is one pass over A, which forms A'Ap a row at a time. So the gradient A'r is carried
// by a recurrence, and is recomputed whenever it has shrunk enough for its rounding errors to show.
// Under bounds, the iteration runs on the entries that are not held at one, and starts afresh when
// it meets a bound or when the held entries pull away far harder than the free ones.
#include <cmath>

#include "linalg/run.h"

namespace allsum::linalg {
namespace {

class Descent {
 public:
  explicit Descent(Run& run) : run_(run), held_(run.lower.size()) {}

  Status solve(Trial trial) {
    refresh();
    if (run_.solved()) return Status::kConverged;
    if (!(frobenius_ > 1e-100 && frobenius_ < 1e120)) throw OutOfRange{};
    restart();
    for (std::int64_t iteration = 1;; ++iteration) {
      if (run_.measured() && slope() <= noise()) return verdict();
      if (run_.steps_left() < run_.all_rows) return Status::kMaxSweeps;
      const double curvature = run_.apply_normal(direction_, image_);
      require_finite(curvature);
      run_.spend(run_.all_rows);
      if (curvature == 0) return verdict();
      const double length = free_ / curvature, squares_before = squares_, slope_before = slope();
      longest_ = std::max(longest_, length);
      if (run_.measured() && stationary()) return Status::kLeastSquares;
      const double room = room_along_direction();
      length > room ? meet_bounds(length, room) : advance(length);
      run_.report();
      if (run_.measured() && run_.solved()) return Status::kConverged;
      if (stalled_) return verdict();
      const double left = std::min(squares_ / squares_before, slope() / slope_before);
      if (iteration > trial.grace && left > trial.rate * trial.rate) return Status::kUnfinished;
    }
  }

 private:
  double slope() const { return free_ + pull_; }
  double noise() const { return 1e-29 * frobenius_ * fresh_squares_; }
  bool passes(double tolerance) const {
    return slope() <= tolerance * tolerance * frobenius_ * squares_;
  }

  // The usual test alone passes too early if A is ill-conditioned. So ask for more, and for x to
  // have settled, going by the flattest direction seen.
  bool stationary() const {
    const double rtol = run_.options.rtol;
    return passes(1e-3 * rtol) && longest_ * longest_ * slope() <= rtol * rtol * squares(run_.x);
  }

  // For when rounding errors allow no more progress.
  Status verdict() {
    if (!run_.measured()) refresh();
    return passes(std::max(run_.options.rtol, 1e-12)) ? Status::kLeastSquares : Status::kStalled;
  }

  bool blocked(std::size_t j) const {
    return (run_.x[j] <= run_.lower[j] && gradient_[j] <= 0) ||
           (run_.x[j] >= run_.upper[j] && gradient_[j] >= 0);
  }

  void split_gradient() {
    free_ = held_.empty() ? squares(gradient_) : 0;
    pull_ = 0;
    for (std::size_t j = 0; j < held_.size(); ++j) {
      if (!held_[j] || !blocked(j)) (held_[j] ? pull_ : free_) += gradient_[j] * gradient_[j];
    }
  }

  void refresh() {
    const ProductSums sums = run_.measure(nullptr, &gradient_);
    squares_ = fresh_squares_ = sums.squares;
    frobenius_ = sums.frobenius;
    split_gradient();
    fresh_slope_ = slope();
  }

  void turn(double keep) {
    combine(keep, direction_, 1, gradient_);
    for (std::size_t j = 0; j < held_.size(); ++j) {
      if (held_[j]) direction_[j] = 0;
    }
  }

  bool outpulled() const { return pull_ > 1e4 * free_; }

  // Entries that were let go at once would meet their bounds again, in ever shorter steps.
  void restart() {
    for (std::size_t j = 0; j < held_.size(); ++j) {
      held_[j] = run_.x[j] <= run_.lower[j] || run_.x[j] >= run_.upper[j];
    }
    split_gradient();
    if (outpulled()) {
      for (std::size_t j = 0; j < held_.size(); ++j) held_[j] = blocked(j);
      split_gradient();
    }
    fresh_slope_ = std::max(fresh_slope_, slope());
    direction_.assign(run_.x.size(), 0);
    turn(0);
  }

  void advance(double length) {
    const double before = free_;
    combine(1, run_.x, length, direction_);
    run_.clip();
    combine(1, gradient_, length, image_);
    squares_ -= length * before;
    run_.moved(0, squares_);
    split_gradient();
    const bool faded = squares_ < 1e-13 * fresh_squares_ || slope() < 1e-16 * fresh_slope_;
    if (faded || squares_ <= run_.goal || slope() <= noise() || stationary()) {
      const double carried = slope();
      refresh();
      if (slope() > 4 * carried) {
        stalled_ = slope() > std::exchange(drifted_slope_, slope()) / 4;
        return restart();
      }
    }
    outpulled() ? restart() : turn(free_ / before);
  }

  double room_along_direction() const {
    double room = kInfinity;
    for (std::size_t j = 0; j < held_.size(); ++j) {
      if (direction_[j] == 0) continue;
      const double bound = direction_[j] > 0 ? run_.upper[j] : run_.lower[j];
      room = std::min(room, (bound - run_.x[j]) / direction_[j]);
    }
    return room;
  }

  // A clipped step can meet many bounds at once. The step to the first bound is sure to descend.
  void meet_bounds(double length, double room) {
    const Vector from(run_.x.begin(), run_.x.end());
    const double before = squares_;
    for (int tries = 5;; --tries, length /= 4) {
      const bool last = tries == 0 || length <= room;
      std::ranges::copy(from, run_.x.begin());
      combine(1, run_.x, last ? room * (1 + 1e-12) : length, direction_);
      run_.clip();
      refresh();
      if (last || squares_ < before) return restart();
    }
  }

  Run& run_;
  Vector gradient_, direction_, image_;
  std::vector<char> held_;
  // All of these but `longest_` are squared norms. The slope is the gradient's, less the entries
  // that push against a bound; `pull_` is the held entries' part of it.
  double squares_ = 0, free_ = 0, pull_ = 0, frobenius_ = 0, longest_ = 0;
  double fresh_squares_ = 0, fresh_slope_ = 0, drifted_slope_ = kInfinity;
  bool stalled_ = false;
};

}  // namespace

Status run_cgls(Run& run, Trial trial) {
  run.begin(Method::kCgls);
  return Descent(run).solve(trial);
}

}  // namespace allsum::linalg
