#include "linalg/workers.h"

#include <cmath>

namespace allsum::linalg {

Workers::Workers(Run& run, std::size_t count)
    : run_(run),
      shared_(count > 1 && !run.options.simulated),
      scales_(run.a.rows()),
      residuals_(run.a.rows()),
      pending_(run.options.simulated ? count : 0) {
  const Matrix& a = run.a;
  const std::size_t batch = a.rows_holding(kEntriesPerCheck);
  for (std::size_t i = 0; i < a.rows(); ++i) {
    const double squares = a.squares(i);
    scales_[i] = squares >= kEmpty ? 1 / std::sqrt(squares) : 0;
    if (i % batch == 0) run.pool.check_cancelled();
  }
  const std::size_t step_entries = run.gram ? a.rows() + a.columns() : a.entries();
  steps_per_check_ = run.options.keeps_residual ? kEntriesPerCheck / (step_entries + 1) + 1 : batch;
  const bool own = run.options.own_rows;
  workers_.reserve(count);
  for (std::size_t w = 0; w < count; ++w) {
    const std::uint64_t seed = Random(run.random.next() + run.options.rank).next();
    workers_.push_back({Sampler(run.options, scales_, own ? w : 0, own ? count : 1, seed)});
  }
}

Workers::Norms Workers::take_round(std::size_t steps) {
  const std::size_t count = workers_.size();
  if (run_.options.simulated) {
    simulate(steps);
  } else {
    run_.pool.run(count, [&](std::size_t w) {
      work(workers_[w], steps * (w + 1) / count - steps * w / count);
    });
  }
  if (run_.options.keeps_residual) return residual_norms();
  Norms norms;
  for (Worker& worker : workers_) {
    const Norms errors = std::exchange(worker.errors, {});
    norms.unit += errors.unit * run_.a.rows() / steps;
    norms.unscaled += errors.unscaled * run_.a.rows() / steps;
  }
  return norms;
}

Workers::Norms Workers::recompute() {
  run_.measure(residuals_.data());
  for (std::size_t i = 0; i < scales_.size(); ++i) residuals_[i] *= scales_[i];
  return residual_norms();
}

Workers::Norms Workers::residual_norms() {
  Norms norms;
  double largest = 0;
  for (std::size_t i = 0; i < scales_.size(); ++i) {
    const double unit = residuals_[i], unscaled = scales_[i] > 0 ? unit / scales_[i] : 0;
    norms.unit += unit * unit;
    norms.unscaled += unscaled * unscaled;
    largest = std::max(largest, std::abs(unit));
  }
  for (Worker& worker : workers_) worker.sampler.set_ceiling(largest);
  return norms;
}

void Workers::work(Worker& worker, std::size_t steps) {
  const SolverOptions& options = run_.options;
  const double* r = residuals_.data();
  for (std::size_t step = 0; step < steps; ++step) {
    if (step % steps_per_check_ == 0) run_.pool.check_cancelled();
    double error = 0;
    std::uint64_t read_at = applied_.load(std::memory_order_relaxed);
    const std::optional<Row> row =
        options.snapshot ? worker.sampler.draw_from_snapshot(r, error) : worker.sampler.draw(r);
    if (!row) return;
    if (!options.keeps_residual) {
      const double unscaled = run_.b[*row] - run_.a.dot(*row, run_.x.data(), shared_);
      error = unscaled * scales_[*row];
      worker.errors.unit += error * error;
      worker.errors.unscaled += unscaled * unscaled;
    } else if (!options.snapshot) {
      read_at = applied_.load(std::memory_order_relaxed);
      error = load_shared(r + *row);
    }
    apply(worker, *row, error, read_at);
  }
}

// With T workers, a job lands T - 1 ticks after it chose its row. It reads its entry of r when it
// chooses (a snapshot), or half way to landing (live).
void Workers::simulate(std::size_t steps) {
  const std::size_t count = pending_.size(), lands = count - 1;
  const std::size_t reads = run_.options.snapshot ? 0 : lands - lands / 2;
  for (std::size_t landed = 0; landed < steps; ++tick_) {
    if (tick_ % steps_per_check_ == 0) run_.pool.check_cancelled();
    pending_[tick_ % count].row = workers_[tick_ % count].sampler.draw(residuals_.data());
    if (tick_ >= reads) {
      PendingStep& job = pending_[(tick_ - reads) % count];
      job.error = job.row ? residuals_[*job.row] : 0;
      job.read_at = applied_;
    }
    if (tick_ >= lands) {
      const PendingStep& job = pending_[(tick_ - lands) % count];
      if (job.row) apply(workers_[0], *job.row, job.error, job.read_at);
      ++landed;
    }
  }
}

void Workers::apply(Worker& worker, Row row, double error, std::uint64_t read_at) {
  const double factor = run_.outcome.relaxation * error;
  if (run_.options.keeps_residual) {
    const double largest = subtract_gram_row(worker, row, factor);
    for (Worker& each : workers_) each.sampler.raise(largest);
  }
  run_.a.add(row, factor * scales_[row], run_.x.data(), shared_);
  const std::uint64_t staleness = applied_.fetch_add(1, std::memory_order_relaxed) - read_at;
  worker.total_staleness += staleness;
  worker.max_staleness = std::max(worker.max_staleness, staleness);
}

// Returns the largest magnitude that it wrote to r.
double Workers::subtract_gram_row(Worker& worker, Row row, double factor) {
  const Matrix& a = run_.a;
  double* r = residuals_.data();
  if (run_.gram) return run_.gram->add(row, -factor, r, shared_);
  if (run_.transposed) {
    double largest = 0;
    a.visit(row, [&](std::size_t column, double value) {
      const double share = -factor * scales_[row] * value;
      largest = std::max(largest, run_.transposed->add(column, share, r, shared_));
    });
    return largest;
  }
  worker.spread.assign(a.columns(), 0);
  worker.gram_row.resize(a.rows());
  a.add(row, scales_[row], worker.spread.data());
  a.product(0, a.rows(), nullptr, worker.spread.data(), worker.gram_row.data(), nullptr);
  for (std::size_t i = 0; i < a.rows(); ++i) worker.gram_row[i] *= scales_[i];
  const Matrix negated(Storage{.rows = 1, .columns = a.rows(), .values = worker.gram_row.data()});
  return negated.add(0, factor, r, shared_);
}

void Workers::describe(Outcome& outcome) const {
  for (const Worker& worker : workers_) {
    outcome.staleness += double(worker.total_staleness) / std::max<std::uint64_t>(applied_, 1);
    outcome.max_staleness = std::max(outcome.max_staleness, worker.max_staleness);
  }
  outcome.threads = workers_.size();
  outcome.coupling = coupling();
}

// The mean of |Q_ij| over pairs of different rows that are not empty, from a sample if need be.
double Workers::coupling() const {
  std::vector<Row> rows;
  for (std::size_t i = 0; i < scales_.size(); ++i) {
    if (scales_[i] > 0) rows.push_back(i);
  }
  if (rows.size() < 2) return 0;
  Random(0).shuffle(rows);
  const std::size_t probes = std::min<std::size_t>(rows.size(), run_.gram ? 512 : 64);
  const std::size_t others = run_.gram ? rows.size() : std::min<std::size_t>(rows.size(), 256);
  double sum = 0;
  Vector spread(run_.a.columns());
  for (const Row i : std::span(rows).first(probes)) {
    run_.pool.check_cancelled();
    if (run_.gram) {
      run_.gram->visit(i,
                       [&](std::size_t j, double value) { sum += j != i ? std::abs(value) : 0; });
      continue;
    }
    run_.a.add(i, scales_[i], spread.data());
    for (const Row j : std::span(rows).first(others)) {
      if (j != i) sum += std::abs(run_.a.dot(j, spread.data())) * scales_[j];
    }
    run_.a.visit(i, [&](std::size_t column, double) { spread[column] = 0; });
  }
  return sum / probes / (others - 1);
}

}  // namespace allsum::linalg
