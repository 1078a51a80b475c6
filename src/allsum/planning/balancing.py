"""Packing trees by local search, in stages that each allow more trees or deeper ones.

The native balancer (csrc/planning/balancer.h) does the work. The packings on the way are the rungs
of a ladder from one shallowest tree towards the full rate.
"""

import math
from collections.abc import Iterator

import numpy as np

from allsum._core.planning import Balancer
from allsum.planning.ceiling import Ceiling
from allsum.planning.packing import Packing, blend
from allsum.planning.problems import TreeProblem
from allsum.planning.watch import Watch

WORK_BETWEEN_REPORTS = 3e7
MOST_WORK = 1e10


class Balancing:
    """One run. `rungs` holds each stage's best state that beat all before it."""

    def __init__(self, problem: TreeProblem, ceiling: Ceiling, watch: Watch) -> None:
        self._problem, self._ceiling, self._watch = problem, ceiling, watch
        hosts, arcs = problem.graph.host_count, len(problem.graph.capacity)
        ample = max(4e3 * hosts * arcs * len(problem.directions), 1e7)
        self._allowance = min(ample, 6e7 * math.sqrt(min(arcs, 8 * hosts)), MOST_WORK)
        if problem.graph.size > hosts or problem.mix_of_group.size > 1:
            self._allowance = min(4 * ample, 6e7 * math.sqrt(min(arcs, 8 * hosts)))
        self._work = 0.0
        self._turn_work = 0.0  # What rebuilding one slice took last.
        self._rate = 0.0
        self.rungs: list[Balancer] = []

    def run(self) -> Packing:
        """Climb until the gap is small or the allowance is spent, and return the top rung."""
        limit = self._problem.least_depth or 1
        unlimited = self._problem.graph.host_count - 1
        state = self._settle(self._plant(limit), limit)
        while not self._finished():
            gap = self._ceiling.gap(state.rate)
            deeper_limit = min(limit + 1 + limit // 8, unlimited)
            wider = self._settle(self._split(state.copy(), limit), limit)
            if (
                limit < unlimited
                and not self._finished()
                and self._ceiling.gap(wider.rate) > 0.62 * gap
            ):
                deeper = self._settle(state, deeper_limit)
                stalled = self._ceiling.gap(wider.rate) > 0.75 * gap
                if deeper.rate > wider.rate * (1 + gap / 20):
                    wider, limit = deeper, deeper_limit
                elif stalled:
                    limit = deeper_limit
            state = wider
        return self.packing(self.rungs[-1])

    def packing(self, state: Balancer) -> Packing:
        """Read out a rung."""
        trees, weights = state.packing()
        columns = self._problem.batch(trees).columns()
        return blend(self._problem, self._ceiling.capacity, columns, weights)

    def _finished(self) -> bool:
        met = self._ceiling.gap(self._rate) <= 1e-5
        return met or self._work > self._allowance or self._watch.stopped

    def _plant(self, limit: int) -> Balancer:
        """Give each root one tree. No plan is valid before that, so it is never cut short."""
        state = self._problem.balancer(self._ceiling.capacity)
        while True:
            state.tune(8, self._ceiling.bound, limit)
            if state.plant(16):
                self._turn_work = state.work / len(state)
                return state

    def _split(self, state: Balancer, limit: int) -> Balancer:
        gap = self._ceiling.gap(state.rate)
        state.tune(4 / gap, self._ceiling.bound, limit)
        wanted = math.ceil(len(state) * 0.5)
        for count in self._portions(wanted, state):
            state.split(count, 0.3 * gap)
        return state

    def _settle(self, state: Balancer, limit: int) -> Balancer:
        """Sweep over the trees as the strain sharpens, and learn from the mean prices."""
        ceiling = self._ceiling
        affordable = self._allowance / 60 / (self._turn_work * len(state) + 3e4)
        sweeps = int(np.clip(affordable, 5, 100))
        best, prices = state.copy(), np.zeros(len(ceiling.capacity))
        for sharpness in np.geomspace(2, 16, sweeps).tolist():
            self._rate = max(self._rate, best.rate)
            if self._finished():
                break
            gap = ceiling.gap(best.rate)
            state.tune(sharpness / gap, ceiling.bound, limit)
            for count in self._portions(len(state), state):
                state.improve(count)
            latest = state.prices()
            prices += latest / (latest.sum() * sharpness or 1.0)
            if state.rate > best.rate:
                best = state.copy()
        self._rate = max(self._rate, best.rate)
        if prices.any() and not ceiling.exact:
            ceiling.consider_rounded(prices)
        if not self.rungs or best.rate > self.rungs[-1].rate * (1 + 1e-9):
            self.rungs.append(best)
        return best.copy()

    def _portions(self, turns: int, state: Balancer) -> Iterator[int]:
        """Deal out turns a few at a time, counting the work and reporting in between."""
        while turns > 0 and not self._watch.stopped:
            count, before = (
                min(turns, math.ceil(WORK_BETWEEN_REPORTS / self._turn_work)),
                state.work,
            )
            yield count
            turns -= count
            self._turn_work = max(state.work - before, 1.0) / count
            self._work += state.work - before + 3e4
            unit = self._ceiling.unit
            done = self._work / self._allowance / 2
            self._watch.report(done, self._rate * unit, self._ceiling.bound * unit)
