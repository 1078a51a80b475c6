// What a tree pays for each arc. Arcs that share a capacity share a row, and so a price.
#pragma once

#include <cmath>

#include "planning/graph.h"

namespace allsum::planning {

// The congestion on a row at a level of load: exponential, until that would overflow.
inline double congestion(double level) {
  constexpr double kKnee = 50;
  if (level < -10 * kKnee) return 0;
  if (level <= kKnee) return std::exp(level);
  const double over = level - kKnee;
  return std::exp(kKnee) * (1 + over + over * over / 2);
}

// The mean slope of `congestion` from `level`, where it is `here`, to `level + step`.
inline double slope(double level, double here, double step) {
  if (std::abs(step) > 0.25 || level > 40) return (congestion(level + step) - here) / step;
  return here * (1 + step / 2 * (1 + step / 3 * (1 + step / 4)));
}

class ArcPrices {
 public:
  // Prices that use does not change.
  ArcPrices(const Ints& row_of_arc, Floats prices)
      : row_of_arc_(row_of_arc.data()), prices_(std::move(prices)) {}

  // Each use raises a row's level by its step, and pays for the congestion that this adds.
  ArcPrices(const Ints& row_of_arc, Floats levels, const Floats& congestions, Floats steps)
      : row_of_arc_(row_of_arc.data()),
        prices_(levels.size()),
        levels_(std::move(levels)),
        steps_(std::move(steps)) {
    for (std::size_t row = 0; row < prices_.size(); ++row) {
      prices_[row] = slope(levels_[row], congestions[row], steps_[row]);
    }
  }

  double operator[](int arc) const { return prices_[row_of_arc_[arc]]; }
  bool rises() const { return !steps_.empty(); }

  // Records `times` more uses of each arc, or fewer if it is negative.
  void use(std::span<const int> arcs, int times) {
    if (!rises()) return;
    for (const int arc : arcs) {
      const int row = row_of_arc_[arc];
      const double level = levels_[row] += times * steps_[row];
      prices_[row] = slope(level, congestion(level), steps_[row]);
    }
  }

 private:
  const int* row_of_arc_;
  Floats prices_, levels_, steps_;
};

}  // namespace allsum::planning
