"""The linear programme over the columns found so far, solved by HiGHS."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allsum.network.graph import Floats, Ints
from allsum.planning.problems import Problem, Proposals

_OPTIONS = {
    "threads": 1,  # The simplex method uses one. Else HiGHS starts a worker for every other core.
    "output_flag": False,
    "solver": "simplex",
    # The primal method goes on from the old basis when columns are added, and may stop anywhere.
    "simplex_strategy": 4,
    "parallel": "off",
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
}


@dataclass(frozen=True, eq=False)
class Column:
    """One tree or path. `arcs[e]` lists the arcs of edge e from its end back, padded with -1."""

    group: int
    arcs: Ints
    depth: int
    penalty: float
    rows: Ints
    counts: Ints


@dataclass(frozen=True, eq=False)
class Packing:
    """Columns with rates that fit the capacities, and the load that they put on each row."""

    rate: float
    columns: list[Column]
    rates: Floats
    loads: Floats

    @property
    def depth(self) -> int:
        """The depth of the deepest column."""
        return max((column.depth for column in self.columns), default=0)


class Master:
    """Maximises the rate, or after `hold`, minimises the penalty at a given rate.

    The variables are the mixes, then the columns. The constraints are the rows' capacities, then
    one for each group, then the total rate.
    """

    def __init__(self, problem: Problem, capacity: Floats) -> None:
        import highspy

        self._problem, self._capacity = problem, capacity
        self._usable = (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kIterationLimit)
        self._highs: Any = highspy.Highs()
        for option, value in _OPTIONS.items():
            self._highs.setOptionValue(option, value)
        self.columns: list[Column] = []
        self._known: dict[tuple[int, int, bytes], float] = {}
        self._holding = False
        self._entries = 0
        self._dense = 0
        self.work = 0.0
        rows, groups = len(capacity), len(problem.mix_of_group)
        self._mixes = int(problem.mix_of_group.max()) + 1
        self._total_row = rows + groups
        lower = np.concatenate([np.full(rows, -np.inf), np.zeros(groups + 1)])
        upper = np.concatenate([capacity, np.full(groups + 1, np.inf)])
        self._highs.addRows(len(lower), lower, upper, 0, [], [], [])
        for mix in range(self._mixes):
            members = np.flatnonzero(problem.mix_of_group == mix)
            index = np.append(rows + members, self._total_row)
            values = np.append(-problem.share_of_group[members], 1.0)
            self._highs.addCol(-1.0, 0.0, np.inf, len(index), index, values)
        self.prices = np.zeros(rows)
        self._worth = np.zeros(groups)
        self._reduced = np.zeros(0)

    def add(self, columns: Iterable[Column]) -> int:
        """Add those columns that are new, and return how many that was."""
        fresh = []
        for column in columns:
            key = _key(column)
            if column.penalty < self._known.get(key, np.inf):
                self._known[key] = column.penalty
                fresh.append(column)
        if not fresh:
            return 0
        first = len(self._capacity)
        index = np.concatenate([part for c in fresh for part in (c.rows, [first + c.group])])
        values = np.concatenate([part for c in fresh for part in (c.counts, [1.0])])
        starts = np.cumsum([0] + [len(column.rows) + 1 for column in fresh[:-1]])
        costs = np.array([column.penalty for column in fresh]) * self._holding
        lower, upper = np.zeros(len(fresh)), np.full(len(fresh), np.inf)
        self._highs.addCols(len(fresh), costs, lower, upper, len(index), starts, index, values)
        self.columns += fresh
        self._entries += len(index)
        return len(fresh)

    def offer(self, batches: Iterable[Proposals], only_improving: bool = True) -> int:
        """Add the proposals that would improve the last solution, and return how many."""
        row_of_arc = self._problem.row_of_arc
        prices = np.append(self.prices[row_of_arc], 0.0)
        columns = []
        for batch in batches:
            cost = prices[batch.arcs].sum(axis=(1, 2)) + batch.penalties * self._holding
            improving = cost < self._worth[batch.groups] * (1 - 1e-9) - 1e-9
            columns += _columns(batch, np.flatnonzero(improving | (not only_improving)), row_of_arc)
        return self.add(columns)

    def hold(self, rate: float) -> None:
        """From now on keep the rate at `rate`, and minimise the penalty."""
        self._holding = True
        costs = np.array([0.0] * self._mixes + [column.penalty for column in self.columns])
        self._highs.changeColsCost(len(costs), np.arange(len(costs)), costs)
        self._highs.changeRowBounds(self._total_row, rate, np.inf)

    def allow(self, column: Column, allowed: bool) -> None:
        """Let a column carry data, or stop it."""
        variable = self._mixes + self.columns.index(column)
        self._highs.changeColBounds(variable, 0.0, np.inf if allowed else 0.0)

    def solve(self, allowance: float) -> Packing | None:
        """Return the best packing of the columns, or None if the solver finds none.

        `allowance` is the value of `work` at which to settle for less.
        """
        if not self.work:
            self._dense = min(max(len(self.columns) - len(self._worth), 0), len(self._capacity))
        # A pivot passes over the matrix, and over the factors of the basis's dense part.
        pivot_work = 4 * (self._entries + 10 * self._total_row) + 1.3 * self._dense**2
        pivots = (allowance - self.work) / pivot_work
        self._highs.setOptionValue("simplex_iteration_limit", int(np.clip(pivots, 100, 10**6)))
        if self._highs.run().name == "kError":
            # HiGHS refuses a thread count other than the one that the program has used before.
            self._highs.setOptionValue("threads", 0)
            self._highs.run()
        self.work += (max(self._highs.getInfo().simplex_iteration_count, 0) + 20) * pivot_work
        if self._highs.getModelStatus() not in self._usable:
            return None
        solution = self._highs.getSolution()
        duals, rows = np.array(solution.row_dual), len(self._capacity)
        self.prices = np.where(duals[:rows] < -1e-11, -duals[:rows], 0.0)
        self._worth = duals[rows:-1]
        self._reduced = np.array(solution.col_dual)[self._mixes :]
        values = np.array(solution.col_value)[self._mixes :]
        used = np.flatnonzero(values > 0)
        self._dense = max(len(used) - len(self._worth), 0)
        return fit(self._problem, self._capacity, [self.columns[i] for i in used], values[used])

    def prune(self, keep: int) -> None:
        """Forget all but the `keep` idle columns that are nearest to being useful."""
        idle = np.flatnonzero(self._reduced > 1e-9)
        if len(idle) < 2 * keep:
            return
        dropped = np.sort(idle[np.argsort(self._reduced[idle], kind="stable")[keep:]])
        self._highs.deleteCols(len(dropped), dropped + self._mixes)
        for index in dropped[::-1].tolist():
            column = self.columns.pop(index)
            self._known.pop(_key(column), None)
            self._entries -= len(column.rows) + 1
        self._reduced = np.zeros(0)


def fit(problem: Problem, capacity: Floats, columns: Sequence[Column], rates: Floats) -> Packing:
    """Lower `rates` until they meet the capacities and shares exactly, not just to a tolerance."""
    if not columns:
        return Packing(0.0, [], rates, np.zeros(len(capacity)))
    sizes = np.array([len(column.rows) for column in columns])
    rows = np.concatenate([column.rows for column in columns])
    counts = np.concatenate([column.counts for column in columns])
    groups = np.array([column.group for column in columns])

    def loads() -> Floats:
        return np.bincount(rows, counts * np.repeat(rates, sizes), len(capacity)).astype(float)

    room = capacity / np.maximum(loads(), capacity)
    rates = rates * np.minimum.reduceat(room[rows], np.cumsum(sizes) - sizes)
    supported = np.bincount(groups, rates, len(problem.mix_of_group)) / problem.share_of_group
    mixes = np.full(problem.mix_of_group.max() + 1, np.inf)
    np.minimum.at(mixes, problem.mix_of_group, supported)
    rates = rates * mixes[problem.mix_of_group[groups]] / supported[groups]
    used = np.flatnonzero(rates > 0)
    return Packing(float(mixes.sum()), [columns[i] for i in used.tolist()], rates[used], loads())


def blend(problem: Problem, capacity: Floats, batches: Sequence[Proposals]) -> Packing:
    """Give every batch, each with one column for each group, an equal part of the data."""
    columns: dict[tuple[int, int, bytes], Column] = {}
    votes: Counter[Column] = Counter()
    for batch in batches:
        for column in _columns(batch, np.arange(len(batch.groups)), problem.row_of_arc):
            votes[columns.setdefault(_key(column), column)] += 1
    rates = np.array([count * problem.share_of_group[c.group] for c, count in votes.items()])
    loads = fit(problem, np.full_like(capacity, 1e300), list(votes), rates).loads
    return fit(problem, capacity, list(votes), rates / (loads / capacity).max())


def _key(column: Column) -> tuple[int, int, bytes]:
    return column.group, column.depth, column.rows.tobytes() + column.counts.tobytes()


def _columns(batch: Proposals, chosen: Ints, row_of_arc: Ints) -> list[Column]:
    arcs = batch.arcs[chosen]
    owners = np.nonzero(arcs >= 0)[0]
    cells, counts = np.unique(
        owners * len(row_of_arc) + row_of_arc[arcs[arcs >= 0]], return_counts=True
    )
    owners, rows = np.divmod(cells, len(row_of_arc))
    ends = np.searchsorted(owners, np.arange(len(chosen) + 1)).tolist()
    details = (values[chosen].tolist() for values in (batch.groups, batch.depths, batch.penalties))
    return [
        Column(group, edges, depth, penalty, rows[start:end], counts[start:end])
        for edges, start, end, group, depth, penalty in zip(
            arcs, ends, ends[1:], *details, strict=False
        )
    ]
