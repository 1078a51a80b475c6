"""Routing an all-to-all by local search (csrc/planning/concurrent_flow.h)."""

import numpy as np

from allsum.planning.packing.dual_bound import DualBound
from allsum.planning.packing.problems import PathProblem
from allsum.planning.packing.solution import Packing, fit
from allsum.planning.progress import ProgressMonitor

WORK = 1e10
SWEEPS = 30, 400  # The fewest and the most.
SHARPNESS = 4, 1000  # In the first and last sweeps.
SWEEPS_BETWEEN_BOUNDS = 10


def spread(problem: PathProblem, dual: DualBound, monitor: ProgressMonitor) -> Packing:
    """Sweep over the pairs as the prices sharpen, and lower the bound with their means."""
    flow = problem.concurrent_flow(dual.capacity)
    # A sweep is about three times the work of finding the first paths.
    sweeps = int(np.clip(min(WORK / flow.work / 3, len(problem.sources)), *SWEEPS))
    prices = np.zeros(len(dual.capacity))
    for sweep, sharpness in enumerate(np.geomspace(*SHARPNESS, sweeps).tolist()):
        rate, bound = flow.rate * dual.unit, dual.bound * dual.unit
        if dual.is_met(flow.rate) or monitor.report(sweep / sweeps / 2, rate, bound):
            break
        flow.sweep(sharpness)
        latest = flow.prices()
        prices += latest / ((latest * dual.capacity).sum() or 1.0)
        if (sweeps - 1 - sweep) % SWEEPS_BETWEEN_BOUNDS == 0:
            dual.consider(prices)
            prices = np.zeros_like(prices)
    pairs, starts, arcs, weights = flow.packing()
    heaviest_first = np.argsort(-weights, kind="stable")  # The simplex starts from the first.
    columns = problem.batch(pairs, starts, arcs).columns(heaviest_first)
    return fit(problem, dual.capacity, columns, weights[heaviest_first], fill=True)
