// The norm in which x is measured when A's columns are scaled to length 1. A itself is not changed:
// the scaling acts as a diagonal preconditioner.
#pragma once

#include "linalg/vectors.h"

namespace allsum::linalg {

class ColumnScaling {
 public:
  ColumnScaling() = default;  // Scales nothing.

  // Columns whose squared norm is `least` or less are left out: their entries of x never move.
  ColumnScaling(const Vector& column_squares, double least) : squares_(column_squares) {
    for (const double each : squares_) {
      weights_.push_back(each > least ? 1 / each : 0);
      columns_ += each > least;
    }
  }

  bool active() const { return !weights_.empty(); }
  std::size_t columns() const { return columns_; }  // Those that are not left out.
  double weight(std::size_t j) const { return active() ? weights_[j] : 1; }

  double dot(std::span<const double> left, std::span<const double> right) const {
    if (!active()) return linalg::dot(left, right);
    double sum = 0;
    for (std::size_t j = 0; j < left.size(); ++j) sum += squares_[j] * left[j] * right[j];
    return sum;
  }
  double squares(std::span<const double> vector) const { return dot(vector, vector); }
  double squared_distance(std::span<const double> from, std::span<const double> to) const {
    double sum = 0;
    for (std::size_t j = 0; j < from.size(); ++j) {
      sum += (active() ? squares_[j] : 1) * (from[j] - to[j]) * (from[j] - to[j]);
    }
    return sum;
  }

 private:
  Vector squares_, weights_;
  std::size_t columns_ = 0;
};

}  // namespace allsum::linalg
