"""Routing an all-to-all by local search (csrc/planning/spreader.h)."""

import numpy as np

from allsum.planning.packing.dual_bound import Ceiling
from allsum.planning.packing.problems import PathProblem
from allsum.planning.packing.solution import Packing, fit
from allsum.planning.progress import Watch

WORK = 1e10
SWEEPS = 30, 400  # The fewest and the most.
SHARPNESS = 4, 1000  # In the first and last sweeps.
SWEEPS_BETWEEN_BOUNDS = 10


def spread(problem: PathProblem, ceiling: Ceiling, watch: Watch) -> Packing:
    """Sweep over the pairs as the prices sharpen, and lower the bound with their means."""
    spreader = problem.spreader(ceiling.capacity)
    # A sweep is about three times the work of finding the first paths.
    sweeps = int(np.clip(min(WORK / spreader.work / 3, len(problem.sources)), *SWEEPS))
    prices = np.zeros(len(ceiling.capacity))
    for sweep, sharpness in enumerate(np.geomspace(*SHARPNESS, sweeps).tolist()):
        rate, bound = spreader.rate * ceiling.unit, ceiling.bound * ceiling.unit
        if ceiling.is_met(spreader.rate) or watch.report(sweep / sweeps / 2, rate, bound):
            break
        spreader.sweep(sharpness)
        latest = spreader.prices()
        prices += latest / ((latest * ceiling.capacity).sum() or 1.0)
        if (sweeps - 1 - sweep) % SWEEPS_BETWEEN_BOUNDS == 0:
            ceiling.consider(prices)
            prices = np.zeros_like(prices)
    pairs, starts, arcs, weights = spreader.packing()
    heaviest_first = np.argsort(-weights, kind="stable")  # The simplex starts from the first.
    columns = problem.batch(pairs, starts, arcs).columns(heaviest_first)
    return fit(problem, ceiling.capacity, columns, weights[heaviest_first], fill=True)
