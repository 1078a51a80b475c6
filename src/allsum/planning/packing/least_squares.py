"""Finishing a packing by least squares (csrc/planning/fitter.h), where the simplex is too slow."""

from allsum.planning.packing.dual_bound import Ceiling
from allsum.planning.packing.local_search import FAIR_GAP, MOST_STARS
from allsum.planning.packing.problems import TreeProblem
from allsum.planning.packing.solution import Packing, blend
from allsum.planning.progress import Watch

MOST_ROWS = 1100
WORK = 2.2e9
CLOSE_ENOUGH = 2e-7  # The normal equations lose half the digits.
TREES_BETWEEN_REPORTS = 25


def finish(problem: TreeProblem, ceiling: Ceiling, watch: Watch, packing: Packing) -> Packing:
    """Return a faster packing than `packing` if one is found, though its trees may be deeper."""
    unsuited = problem.own_roots or len(ceiling.capacity) > MOST_ROWS
    # Through switches the cheapest trees are stars, which need a route for every pair of hosts.
    graph = problem.graph
    starry = graph.size > graph.host_count > MOST_STARS
    if unsuited or ceiling.gap(packing.rate) <= (FAIR_GAP if starry else CLOSE_ENOUGH):
        return packing
    fitter = problem.fitter(ceiling.capacity, ceiling.bound)
    rate, best, going = packing.rate, None, True
    while going and fitter.work < WORK and ceiling.gap(rate) > CLOSE_ENOUGH:
        done = 0.5 + fitter.work / WORK / 2
        if watch.report(done, rate * ceiling.unit, ceiling.bound * ceiling.unit):
            break
        aim = ceiling.bound
        going = fitter.improve(aim, TREES_BETWEEN_REPORTS)
        ceiling.consider(fitter.prices())
        going |= ceiling.bound < aim
        if fitter.rate > rate:
            rate, best = fitter.rate, fitter.packing()
    if best is None:
        return packing
    fitted = blend(problem, ceiling.capacity, problem.batch(best[0]).columns(), best[1])
    return max(packing, fitted, key=lambda candidate: candidate.rate)
