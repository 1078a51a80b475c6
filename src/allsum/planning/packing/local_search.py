"""Packing trees by local search, in stages that each allow more trees or deeper ones.

The native balancer (csrc/planning/balancer.h) does the work. The packings on the way are the rungs
of a ladder from one shallowest tree towards the full rate.
"""

import math
from collections.abc import Iterator

import numpy as np

from allsum._core.planning import Balancer
from allsum.cancellation import check_cancelled
from allsum.planning.packing.column_generation import SMALL_HOSTS
from allsum.planning.packing.dual_bound import Ceiling
from allsum.planning.packing.problems import TreeProblem
from allsum.planning.packing.solution import Packing, blend
from allsum.planning.progress import Watch

WORK_PER_ARC = 6e5
MOST_WORK = 1e10
WORK_BETWEEN_REPORTS = 3e7
CALL_WORK = 3e4  # Python's share of a call.
STAGE_SHARE = 1 / 60  # Of the allowance, for a stage whose sweeps are cheap.
SWEEPS = 5, 100  # The fewest and the most in a stage.
SHARPNESS = 1, 10  # Times the gap, in a stage's first and last sweeps.
GRAIN = 0.3  # The weight of a new tree, in gaps.
# With half as many trees again the gap should shrink to about two thirds. If this much is left,
# deeper trees are tried instead; if this much, they are allowed in any case.
SLOW, STALLED = 0.62, 0.75
MOST_STARS = 256  # Beyond this many hosts, a star of routes from each is too much.
MANY_TREES, FAIR_GAP = 200, 1e-3  # Past both, more trees are not worth their gain.


class Balancing:
    """One run. `rungs` holds each stage's best state that beat all before it."""

    def __init__(self, problem: TreeProblem, ceiling: Ceiling, watch: Watch) -> None:
        self._problem, self._ceiling, self._watch = problem, ceiling, watch
        graph = problem.graph
        effort = 2 if graph.size > graph.host_count or problem.own_roots else 1
        per_arc = min(WORK_PER_ARC, 4e3 * graph.host_count * len(problem.directions))
        self._allowance = float(np.clip(effort * per_arc * len(graph.capacity), 1e7, MOST_WORK))
        # On a small network the simplex method takes over.
        self._tolerance = 1e-5 if graph.host_count <= SMALL_HOSTS else 1e-7
        self._work = self._rate = 0.0
        self._turn_work = 0.0  # What rebuilding one slice took last.
        self.rungs: list[Balancer] = []

    def run(self) -> Packing:
        """Climb until the gap is small or the allowance is spent, and return the top rung."""
        limit = self._problem.least_depth or 1
        unlimited = self._problem.graph.host_count - 1
        state = self._settle(self._plant(limit), limit)
        graph = self._problem.graph
        if graph.size > graph.host_count > MOST_STARS and not self._problem.own_roots:
            # Shallow trees through switches must be very many, and stages here are dear.
            limit += graph.host_count.bit_length() // 2
            state = self._settle(state, limit)
        while not self._finished():
            gap = self._ceiling.gap(state.rate)
            if gap < FAIR_GAP and len(state) > MANY_TREES and not self._problem.own_roots:
                break
            wider = self._settle(self._split(state.copy(), limit), limit)
            left = self._ceiling.gap(wider.rate) / gap
            if left > SLOW and limit < unlimited and not self._finished():
                deeper_limit = min(limit + 1 + limit // 8, unlimited)
                deeper = self._settle(state, deeper_limit)
                if deeper.rate > wider.rate * (1 + gap / 20):
                    wider, limit = deeper, deeper_limit
                elif left > STALLED:
                    limit = deeper_limit
            state = wider
        return self.packing(self.rungs[-1])

    def packing(self, state: Balancer) -> Packing:
        """Read out a rung."""
        check_cancelled()
        trees, weights = state.packing()
        columns = self._problem.batch(trees).columns()
        return blend(self._problem, self._ceiling.capacity, columns, weights)

    def _finished(self) -> bool:
        met = self._ceiling.gap(self._rate) <= self._tolerance
        return met or self._work > self._allowance or self._watch.stopped

    def _plant(self, limit: int) -> Balancer:
        """Give each root one tree. No plan is valid before that, so it is never cut short."""
        state = self._problem.balancer(self._ceiling.capacity)
        while True:
            check_cancelled()
            state.tune(SHARPNESS[-1], self._ceiling.bound, limit)
            if state.plant(16):
                self._turn_work = state.work / len(state)
                return state

    def _split(self, state: Balancer, limit: int) -> Balancer:
        gap = self._ceiling.gap(state.rate)
        state.tune(np.mean(SHARPNESS).item() / gap, self._ceiling.bound, limit)
        for count in self._portions(math.ceil(len(state) / 2), state):
            state.split(count, GRAIN * gap)
        return state

    def _settle(self, state: Balancer, limit: int) -> Balancer:
        """Sweep over the trees as the strain sharpens, and learn from the mean prices."""
        ceiling = self._ceiling
        affordable = STAGE_SHARE * self._allowance / (self._turn_work * len(state) + CALL_WORK)
        best, prices = state.copy(), np.zeros(len(ceiling.capacity))
        self._rate = max(self._rate, best.rate)
        for sharpness in np.geomspace(*SHARPNESS, int(np.clip(affordable, *SWEEPS))).tolist():
            if self._finished():
                break
            state.tune(sharpness / ceiling.gap(best.rate), ceiling.bound, limit)
            for count in self._portions(len(state), state):
                state.improve(count)
            latest = state.prices()
            prices += latest / (latest.sum() * sharpness or 1.0)
            if state.rate > best.rate:
                best, self._rate = state.copy(), max(self._rate, state.rate)
        if prices.any() and not ceiling.is_met(self._rate):
            ceiling.consider_rounded(prices)
        if not self.rungs or best.rate > self.rungs[-1].rate * (1 + 1e-9):
            self.rungs.append(best)
        return best.copy()

    def _portions(self, turns: int, state: Balancer) -> Iterator[int]:
        """Deal out turns a few at a time, counting the work and reporting in between."""
        unit = self._ceiling.unit
        while turns > 0:
            done = self._work / self._allowance / 2
            if self._watch.report(done, self._rate * unit, self._ceiling.bound * unit):
                return
            count = min(turns, math.ceil(WORK_BETWEEN_REPORTS / self._turn_work))
            before = state.work
            yield count
            turns -= count
            self._turn_work = max(state.work - before, 1.0) / count
            self._work += state.work - before + CALL_WORK
