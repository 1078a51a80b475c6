// Finishes a packing of one group when hundreds of rows all limit the rate. The simplex method
// is slow on so dense a matrix, and local search stalls short of the bound.
//
// This is Lawson and Hanson's non-negative least squares, with columns made on demand: the trees'
// loads and some slack must add up to the capacities, and the trees' rates to the bound. The
// residual prices the next tree. If the bound is too high, it also proves a lower one.
#pragma once

#include "planning/problem.h"

namespace allsum::planning {

class LeastSquares {
 public:
  LeastSquares(std::shared_ptr<const Problem> problem, Floats capacity, Ints roots, double bound);

  // Adds up to `count` trees, aiming at `bound`. Returns false once none helps.
  bool improve(double bound, int count);

  double rate() const;
  Floats prices() const;
  std::vector<Slice> slices() const;
  const Problem& problem() const { return *problem_; }
  double work() const { return work_; }

 private:
  // A slice, or with no trees one row's slack.
  struct Column {
    Slice slice;
    Ints rows;      // One for each use.
    Floats factor;  // Its column of the Cholesky factor of the columns' inner products.
  };

  Slice cheapest_slice();
  Column column_of(Slice slice) const;
  double gain(const Column& column) const;
  bool add(Column column);
  void remove(std::size_t index);
  void solve();
  Floats solve_forward(Floats values) const;

  std::shared_ptr<const Problem> problem_;
  Floats capacity_;
  Ints roots_;
  std::vector<Column> columns_;
  Floats residual_;  // By row: the capacity less the load and the slack, over the capacity.
  double bound_ = 0, shortfall_ = 0;
  double rate_weight_;  // The weight of the rate's error against those of the rows.
  double work_ = 0;
  Random random_{0};
};

}  // namespace allsum::planning
