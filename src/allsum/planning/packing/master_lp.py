"""The linear programme over the columns found so far, solved by HiGHS."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from allsum.cancellation import check_cancelled
from allsum.network.graph import Floats
from allsum.planning.packing.problems import Batch, Column, PathProblem, Problem
from allsum.planning.packing.solution import Packing, fit, identity

_WORK_BETWEEN_REPORTS = 5e8
_CALL_WORK = 5e5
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


class MasterLp:
    """Maximises the rate, or after `hold`, minimises the penalty at a given rate.

    The variables are the mixes, then the columns. The constraints are the rows' capacities, then
    one for each group, then the total rate.
    """

    def __init__(
        self,
        problem: Problem,
        capacity: Floats,
        stopped: Callable[[float], bool],
        penalised: bool = False,
    ) -> None:
        """`stopped` is told `work` now and then during a solve, and may cut that short.

        If `penalised`, the columns' penalties count against the rate from the start.
        """
        import highspy

        self._problem, self._capacity, self._stopped = problem, capacity, stopped
        self._usable = (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kIterationLimit)
        self._highs: Any = highspy.Highs()
        for option, value in _OPTIONS.items():
            self._highs.setOptionValue(option, value)
        self.columns: list[Column] = []
        self._known: dict[tuple[int, int, bytes], float] = {}
        self._penalised = penalised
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
        self._group_duals = np.zeros(groups)
        self._reduced = np.zeros(0)

    def add(self, columns: Iterable[Column]) -> int:
        """Add those columns that are new, and return how many that was."""
        fresh = []
        for column in columns:
            key = identity(self._problem, column)
            if column.penalty < self._known.get(key, np.inf):
                self._known[key] = column.penalty
                fresh.append(column)
        if not fresh:
            return 0
        height, each = self._total_row, np.arange(len(fresh))
        owners = np.repeat(each, [len(column.arcs) for column in fresh])
        rows = self._problem.row_of_arc[np.concatenate([column.arcs for column in fresh])]
        groups = len(self._capacity) + np.array([column.group for column in fresh])
        cells = np.append(owners * height + rows, each * height + groups)
        cells, values = np.unique(cells, return_counts=True)
        starts, index = np.searchsorted(cells, each * height), cells % height
        costs = np.array([column.penalty for column in fresh]) * self._penalised
        lower, upper = np.zeros(len(fresh)), np.full(len(fresh), np.inf)
        self._highs.addCols(len(fresh), costs, lower, upper, len(index), starts, index, values)
        self.columns += fresh
        self._entries += len(owners) + len(fresh)
        return len(fresh)

    def offer(self, batch: Batch, only_improving: bool = True) -> int:
        """Add the columns that would improve the last solution, and return how many."""
        cost = (
            batch.costs(self.prices[self._problem.row_of_arc]) + batch.penalties * self._penalised
        )
        improving = cost < self._group_duals[batch.groups] * (1 - 1e-9) - 1e-9
        return self.add(batch.columns(np.flatnonzero(improving | (not only_improving))))

    def hold(self, rate: float) -> None:
        """From now on keep the rate at `rate`, and minimise the penalty."""
        self._penalised = True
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
            self._dense = min(
                max(len(self.columns) - len(self._group_duals), 0), len(self._capacity)
            )
            if isinstance(self._problem, PathProblem):
                self._start_basis()
        self._pivot(allowance)
        if self._highs.getModelStatus() not in self._usable:
            return None
        solution = self._highs.getSolution()
        duals, rows = np.array(solution.row_dual), len(self._capacity)
        self.prices = np.where(duals[:rows] < -1e-11, -duals[:rows], 0.0)
        self._group_duals = duals[rows:-1]
        self._reduced = np.array(solution.col_dual)[self._mixes :]
        values = np.array(solution.col_value)[self._mixes :]
        used = np.flatnonzero(values > 0)
        self._dense = max(len(used) - len(self._group_duals), 0)
        return fit(self._problem, self._capacity, [self.columns[i] for i in used], values[used])

    def _start_basis(self) -> None:
        """Start from each pair's first path, at the rate that fills one row.

        From no paths, the rate stays at zero for more pivots than there are pairs, and every
        pause for a report loses the solver's way across that plateau.
        """
        import highspy

        problem, status = self._problem, highspy.HighsBasisStatus
        firsts = np.unique([column.group for column in self.columns], return_index=True)[1]
        paths = [self.columns[index] for index in firsts.tolist()]
        loads = fit(problem, self._capacity, paths, problem.share_of_group, fill=True).loads
        columns = [status.kBasic] + [status.kLower] * len(self.columns)
        for index in firsts.tolist():
            columns[self._mixes + index] = status.kBasic
        rows = [status.kBasic] * len(loads) + [status.kLower] * len(paths) + [status.kBasic]
        rows[int(np.argmax(loads / self._capacity))] = status.kUpper
        basis = highspy.HighsBasis()
        basis.col_status, basis.row_status = columns, rows
        self._highs.setBasis(basis)

    def _pivot(self, allowance: float) -> None:
        # A pivot passes over the matrix, and over the factors of the basis's dense part.
        pivot_work = 4 * (self._entries + 10 * self._total_row) + 1.3 * self._dense**2
        while True:
            check_cancelled()
            pivots = min(allowance - self.work, _WORK_BETWEEN_REPORTS) / pivot_work
            self._highs.setOptionValue("simplex_iteration_limit", int(max(pivots, 100)))
            if self._highs.run().name == "kError":
                # HiGHS refuses a thread count other than the one that the program has used before.
                self._highs.setOptionValue("threads", 0)
                self._highs.run()
            self.work += (max(self._highs.getInfo().simplex_iteration_count, 0) + 20) * pivot_work
            self.work += _CALL_WORK
            unfinished = self._highs.getModelStatus().name == "kIterationLimit"
            if not unfinished or self.work >= allowance or self._stopped(self.work):
                return

    def prune(self, keep: int) -> None:
        """Forget all but the `keep` idle columns that are nearest to being useful."""
        idle = np.flatnonzero(self._reduced > 1e-9)
        if len(idle) < 2 * keep:
            return
        dropped = np.sort(idle[np.argsort(self._reduced[idle], kind="stable")[keep:]])
        self._highs.deleteCols(len(dropped), dropped + self._mixes)
        for index in dropped[::-1].tolist():
            column = self.columns.pop(index)
            self._known.pop(identity(self._problem, column), None)
            self._entries -= len(column.arcs) + 1
        self._reduced = np.zeros(0)
