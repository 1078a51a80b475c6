"""Column generation: first the best rate, then the shallowest and simplest packing that has it.

Every stage stops when its allowance of work is spent. Work is counted in matrix entries touched,
never in seconds, so the result does not depend on how busy the machine is.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from allsum.errors import Error
from allsum.network.graph import Floats
from allsum.planning.master import Column, Master, Packing, blend, fit
from allsum.planning.problems import TIE_BREAK, PathProblem, Problem
from allsum.plans.bounds import price_bound

CLOSE = 1 - 2e-8  # Two rates this near count as equal.
SMOOTHING = 0.7
TOLL = 0.3
STALLED = 0.6  # A limit on depth is given up when six rounds leave this much of the gap.
# A unit of work takes about a nanosecond.
RATE_WORK = 7e9
DEPTH_WORK = 1e9
TIDY_WORK = 4e8


class Search:
    """Solves one problem. `prices` and `bound` hold the best certificate so far."""

    def __init__(self, problem: Problem, cut_prices: Floats, cut_bound: float) -> None:
        self._problem = problem
        self._random = np.random.default_rng(0)
        # The cut bound sets the scale. A row that could carry far more than that is trimmed, which
        # changes no answer and spares the solver coefficients of wildly different sizes.
        self._unit = cut_bound * math.sqrt(problem.share_of_group.min())
        heaviest_load = 2 * problem.graph.host_count + problem.share_of_group.sum()
        self._capacity = np.minimum(problem.capacity, 2 * heaviest_load * cut_bound) / self._unit
        self._work = 0.0
        self._centre = np.zeros(len(problem.capacity))
        self._centre[problem.row_of_arc[cut_prices > 0]] = 1.0
        self.bound = cut_bound
        self._consider(np.ones(len(problem.capacity)))

    @property
    def prices(self) -> Floats:
        """The price of each arc in the best certificate."""
        return self._centre[self._problem.row_of_arc] / float(self._centre.max())

    def best_rate(self) -> Packing:
        """Return a packing of the highest rate, and find the certificate for it."""
        least = self._problem.least_depth
        limits = [None] if least is None else [least, least + 1, least * 3 // 2 + 3, None]
        packing = self._first_packing()
        # Shallow columns go first: they often suffice, and a search cut short keeps to them.
        for limit in limits:
            if self._is_optimal(packing) or self._work > RATE_WORK:
                break
            tightest = limit is not None and limit == least
            allowance = RATE_WORK / 6 if tightest else RATE_WORK - self._work
            deeper = self._improve(packing.columns, limit, math.inf, allowance)
            if deeper.rate * CLOSE > packing.rate:
                packing = deeper
        if packing.rate == 0:
            raise Error("the linear programme for this network could not be solved")
        return packing

    def simplify(self, packing: Packing) -> Packing:
        """Return a packing of the same rate with few, shallow columns, in bytes per second."""
        packing = self._without_slivers(self._tidy(self._flatten(packing)))
        return replace(packing, rate=packing.rate * self._unit, rates=packing.rates * self._unit)

    def _first_packing(self) -> Packing:
        """Route paths greedily, which saves many rounds and serves if the work runs out."""
        problem, capacity = self._problem, self._capacity
        if not isinstance(problem, PathProblem):
            return fit(problem, capacity, [], np.zeros(0))
        shortest = blend(problem, capacity, problem.propose(1 / capacity, None, self._random))
        if self._is_optimal(shortest):
            return shortest
        return blend(problem, capacity, problem.balance(capacity, self._random))

    def _is_optimal(self, packing: Packing) -> bool:
        return packing.rate * self._unit >= self.bound * CLOSE

    def _consider(self, prices: Floats) -> None:
        problem = self._problem
        arc_prices = prices[problem.row_of_arc]
        bound = price_bound(problem.graph, problem.collective, problem.root, arc_prices)
        if bound < self.bound * (1 - 1e-10):
            self.bound, self._centre = bound, prices

    def _normalised(self, prices: Floats) -> Floats:
        return prices / (float((prices * self._capacity).sum()) or 1.0)

    def _offer(
        self, master: Master, prices: Floats, use: Floats, limit: int | None, improving: bool = True
    ) -> int:
        """Propose columns. Among equal prices, rows with little `use` and short paths win."""
        self._work += self._problem.round_work
        ties = 1 + use + self._random.random(len(use)) / 2
        prices = prices + 30 * TIE_BREAK * (prices.mean() or 1.0) * ties
        batches = self._problem.propose(prices[self._problem.row_of_arc], limit, self._random)
        return master.offer(batches, improving)

    def _improve(
        self, columns: Iterable[Column], limit: int | None, goal: float, allowance: float
    ) -> Packing:
        """Add columns no deeper than `limit` until the rate reaches `goal` or the bound."""
        master = Master(self._problem, self._capacity)
        master.add(columns)
        idle = np.zeros(len(self._capacity))
        self._offer(master, self._normalised(self._centre), idle, limit, improving=False)
        allowance += self._work
        best = fit(self._problem, self._capacity, [], np.zeros(0))
        gaps: list[float] = []
        previous = 0.0
        while (packing := master.solve(allowance - self._work)) is not None:
            best = max(packing, best, key=lambda candidate: candidate.rate)
            gaps.append(min(goal, self.bound / self._unit) - best.rate)
            if best.rate >= goal * CLOSE or self._is_optimal(best):
                break
            if self._work + master.work > allowance:
                break
            if limit is not None and len(gaps) > 6 and gaps[-1] > STALLED * gaps[-7]:
                break
            master.prune(len(packing.columns) + 100)
            if not self._step(master, packing, limit):
                break
            if packing.rate * CLOSE <= previous and self._problem.least_depth is not None:
                # On a plateau many columns are needed together, and the prices find one a round.
                self._offer(master, self._normalised(self._centre), idle, limit, improving=False)
            previous = packing.rate
        self._work += master.work
        return best

    def _step(self, master: Master, packing: Packing, limit: int | None) -> bool:
        """Find improving columns.

        The master's own prices swing wildly, so the first try mixes in the best certificate
        (Wentges' smoothing) and a toll on full rows. Only the last try proves that none exist.
        """
        use = packing.loads / self._capacity
        duals = self._normalised(master.prices)
        smooth = SMOOTHING * self._normalised(self._centre) + (1 - SMOOTHING) * duals
        self._consider(duals)
        self._consider(smooth)
        if self._is_optimal(packing):
            return False
        gap = 1 - packing.rate * self._unit / self.bound
        toll = TOLL * gap * self._normalised((0.05 + use**4) / self._capacity)
        tries = [smooth + toll, duals] + [duals] * (0 if limit is None else 2)
        return any(self._offer(master, prices, use, limit) for prices in tries)

    def _flatten(self, packing: Packing) -> Packing:
        """Bisect for the least depth at which the same rate can be found."""
        if self._problem.least_depth is None:
            return packing
        too_shallow, goal = self._problem.least_depth - 1, packing.rate
        spare: list[Column] = []
        end = self._work + 2 * DEPTH_WORK
        while packing.depth > too_shallow + 1 and self._work < end:
            limit = (too_shallow + packing.depth) // 2
            columns = [column for column in packing.columns + spare if column.depth <= limit]
            attempt = self._improve(columns, limit, goal, DEPTH_WORK)
            if attempt.rate >= goal * CLOSE:
                packing = attempt
            else:
                too_shallow, spare = limit, attempt.columns
        return packing

    def _tidy(self, packing: Packing) -> Packing:
        """Keep the rate and the depth; lower the mean depth and the load, then the column count."""
        master = Master(self._problem, self._capacity)
        master.add(packing.columns)
        master.hold(packing.rate)
        limit = None if self._problem.least_depth is None else packing.depth
        per_arc = 1.0 if limit is None else 1 / self._problem.graph.host_count
        goal, end = packing.rate * CLOSE, self._work + TIDY_WORK
        for _ in range(20):
            solved = master.solve(end - self._work)
            if solved is None or solved.rate < goal:
                return packing
            packing = solved
            if self._work + master.work > end:
                break
            if not self._offer(
                master, master.prices + per_arc, solved.loads / self._capacity, limit
            ):
                break
        return self._thin(master, self._without_slivers(packing), goal)

    def _thin(self, master: Master, best: Packing, goal: float) -> Packing:
        """Ban the thinnest column again and again, and return the simplest packing met."""
        packing, needed = best, set[Column]()
        end = master.work + TIDY_WORK / 2
        for _ in range(40):
            sizes = np.bincount([column.group for column in packing.columns])
            thinnest = (packing.columns[i] for i in np.argsort(packing.rates, kind="stable"))
            column = next((c for c in thinnest if c not in needed and sizes[c.group] > 1), None)
            if column is None or master.work > end:
                break
            master.allow(column, False)
            solved = master.solve(end)
            if solved is None or solved.rate < goal:
                master.allow(column, True)
                needed.add(column)
                continue
            packing = self._without_slivers(solved)
            best = min(best, packing, key=_clutter)
        return best

    def _without_slivers(self, packing: Packing) -> Packing:
        """Drop the columns that carry next to nothing, if the others can make up for them."""
        shares = self._problem.share_of_group[[column.group for column in packing.columns]]
        for sliver in (1e-7, 1e-9):
            kept = np.flatnonzero(packing.rates > sliver * shares * packing.rate)
            if len(kept) == len(packing.columns):
                break
            columns = [packing.columns[index] for index in kept]
            trimmed = fit(self._problem, self._capacity, columns, packing.rates[kept])
            if trimmed.rate >= packing.rate * (1 - 1e-7):
                return trimmed
        return packing


def _clutter(packing: Packing) -> float:
    """Weigh depth against the number of columns: a tenth more penalty must halve them."""
    penalty = np.average([column.penalty for column in packing.columns], weights=packing.rates)
    return float(penalty * len(packing.columns) ** 0.14)
