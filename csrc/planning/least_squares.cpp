#include "planning/least_squares.h"

#include <algorithm>
#include <numeric>

#include "planning/arborescence.h"

namespace allsum::planning {
namespace {

// Four sums in a fixed order: quick, and the same every time.
template <class Term>
double sum(std::size_t count, Term term) {
  double parts[4] = {};
  std::size_t index = 0;
  for (; index + 4 <= count; index += 4) {
    for (int part = 0; part < 4; ++part) parts[part] += term(index + part);
  }
  for (; index < count; ++index) parts[0] += term(index);
  return parts[0] + parts[1] + parts[2] + parts[3];
}

double sum_at(const Floats& values, const Ints& rows) {
  return sum(rows.size(), [&](std::size_t index) { return values[rows[index]]; });
}

}  // namespace

LeastSquares::LeastSquares(std::shared_ptr<const Problem> problem, Floats capacity, Ints roots,
                           double bound)
    : problem_(std::move(problem)),
      capacity_(std::move(capacity)),
      roots_(std::move(roots)),
      residual_(capacity_.size()),
      rate_weight_(problem_->hosts() / bound) {}

bool LeastSquares::improve(double bound, int count) {
  bound_ = bound;
  solve();
  for (; count > 0; --count) {
    const auto [over, under] = std::ranges::minmax_element(residual_);
    const int row = static_cast<int>(under - residual_.begin());
    const bool slackened = *under > -*over && add({{0, 0, {}}, {row}, {}});
    if (slackened) solve();
    if (!add(column_of(cheapest_slice())) && !slackened && !add({{0, 0, {}}, {row}, {}})) {
      return false;
    }
    solve();
  }
  return true;
}

Slice LeastSquares::cheapest_slice() {
  // Without switches all trees have as many arcs, so prices may be shifted instead of clipped.
  const bool switched = problem_->directions[0].switched();
  const double most = std::ranges::max(residual_), spread = most - std::ranges::min(residual_);
  Floats prices;
  for (const double left : residual_) prices.push_back(std::max((switched ? 0 : most) - left, 0.0));
  Slice slice{0, 0, {}};
  if (problem_->folded()) {
    ArcPrices arc_prices(problem_->row_of_arc, std::move(prices));
    const DepthRule rule{problem_->hosts(), spread * 1e-7 + 1e-300};
    const int root = roots_[random_.below(roots_.size())];
    slice.trees = {
        std::make_shared<const Tree>(problem_->build(0, arc_prices, root, rule, random_, work_))};
    return slice;
  }
  std::vector<MinArborescence> arborescences;
  Floats cost(problem_->hosts());
  for (const Graph& graph : problem_->directions) {
    const Floats own = arborescences.emplace_back(graph, problem_->by_arc(prices)).cost_by_root();
    std::ranges::transform(cost, own, cost.begin(), std::plus());
    work_ += 400.0 * graph.size + 20.0 * graph.arc_count() + 50.0 * arborescences.back().steps();
  }
  const int root = std::ranges::min(roots_, {}, [&](int host) { return cost[host]; });
  for (const MinArborescence& each : arborescences) {
    slice.trees.push_back(std::make_shared<const Tree>(each.tree(root)));
  }
  return slice;
}

LeastSquares::Column LeastSquares::column_of(Slice slice) const {
  Ints rows;
  for (const auto& tree : slice.trees) {
    for (const int arc : tree->arcs) rows.push_back(problem_->row_of_arc[arc]);
  }
  slice.weight = 0;
  return {std::move(slice), std::move(rows), {}};
}

double LeastSquares::gain(const Column& column) const {
  return sum_at(residual_, column.rows) +
         (column.slice.trees.empty() ? 0 : rate_weight_ * shortfall_);
}

bool LeastSquares::add(Column column) {
  if (!(gain(column) > 1e-13)) return false;
  Floats scaled(capacity_.size()), products;
  for (const int row : column.rows) scaled[row] += 1 / capacity_[row];
  auto product = [&](const Column& other) {
    const bool both = !column.slice.trees.empty() && !other.slice.trees.empty();
    work_ += 0.8 * std::ssize(other.rows);
    return sum_at(scaled, other.rows) + both * rate_weight_;
  };
  for (const Column& other : columns_) products.push_back(product(other));
  Floats& factor = column.factor = solve_forward(std::move(products));
  const double whole = product(column);
  const double left = whole - sum(factor.size(), [&](auto i) { return factor[i] * factor[i]; });
  if (!(left > 1e-11 * whole)) return false;
  factor.push_back(std::sqrt(left));
  columns_.push_back(std::move(column));
  return true;
}

// Givens rotations make the factor triangular again.
void LeastSquares::remove(std::size_t index) {
  columns_.erase(columns_.begin() + index);
  for (std::size_t pivot = index; pivot < columns_.size(); ++pivot) {
    Floats& own = columns_[pivot].factor;
    const double length = std::hypot(own[pivot], own[pivot + 1]);
    const double cosine = own[pivot] / length, sine = own[pivot + 1] / length;
    for (std::size_t later = pivot; later < columns_.size(); ++later) {
      double* pair = &columns_[later].factor[pivot];
      const double upper = pair[0], lower = pair[1];
      pair[0] = cosine * upper + sine * lower, pair[1] = cosine * lower - sine * upper;
    }
    own.pop_back();
    work_ += 3.0 * (columns_.size() - pivot);
  }
}

Floats LeastSquares::solve_forward(Floats values) const {
  for (std::size_t index = 0; index < values.size(); ++index) {
    const Floats& factor = columns_[index].factor;
    values[index] -= sum(index, [&](std::size_t i) { return factor[i] * values[i]; });
    values[index] /= factor[index];
  }
  return values;
}

// Moves the weights towards those of least squares, dropping each column that reaches zero.
void LeastSquares::solve() {
  while (true) {
    Floats best;
    for (const Column& column : columns_) {
      best.push_back(column.rows.size() + (column.slice.trees.empty() ? 0 : rate_weight_ * bound_));
    }
    best = solve_forward(std::move(best));
    double step = 1;
    int blocking = -1;
    for (int index = static_cast<int>(best.size()) - 1; index >= 0; --index) {
      const Floats& factor = columns_[index].factor;
      const double value = best[index] /= factor[index], weight = columns_[index].slice.weight;
      for (int above = 0; above < index; ++above) best[above] -= value * factor[above];
      if (value < 0 && weight / (weight - value) <= step) {
        step = weight / (weight - value), blocking = index;
      }
    }
    for (std::size_t index = 0; index < best.size(); ++index) {
      double& weight = columns_[index].slice.weight;
      weight = std::max(weight + step * (best[index] - weight), 0.0);
    }
    work_ += 0.7 * best.size() * best.size();
    if (blocking < 0) break;
    remove(blocking);
  }
  residual_ = capacity_, shortfall_ = bound_;
  for (const Column& column : columns_) {
    for (const int row : column.rows) residual_[row] -= column.slice.weight;
    if (!column.slice.trees.empty()) shortfall_ -= column.slice.weight;
    work_ += 0.8 * std::ssize(column.rows);
  }
  std::ranges::transform(residual_, capacity_, residual_.begin(), std::divides());
}

// Slack is never negative, so no row is fuller than its residual says.
double LeastSquares::rate() const {
  return (bound_ - shortfall_) / (1 - std::ranges::min(residual_));
}

Floats LeastSquares::prices() const {
  Floats prices;
  for (const double left : residual_) prices.push_back(std::max(-left, 0.0));
  return prices;
}

std::vector<Slice> LeastSquares::slices() const {
  std::vector<Slice> slices;
  for (const Column& column : columns_) {
    if (!column.slice.trees.empty() && column.slice.weight > 0) slices.push_back(column.slice);
  }
  return slices;
}

}  // namespace allsum::planning
