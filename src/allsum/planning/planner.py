"""The planner's front door."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from allsum.errors import InputError
from allsum.network import Network, NetworkSource, load_network
from allsum.network.documents import show
from allsum.network.graph import Graph
from allsum.planning import lifting
from allsum.planning.cuts import sparsest_cut, tightest_cut
from allsum.planning.limits import check_plannable
from allsum.planning.problems import PathProblem, Problem, TreeProblem
from allsum.planning.ring import find_ring, ring_trees
from allsum.planning.search import Search
from allsum.planning.watch import Callback
from allsum.plans import Certificate, Plan
from allsum.plans.bounds import cut_bound
from allsum.plans.collectives import Collective, find_collective
from allsum.plans.traffic import arc_loads


@dataclass(frozen=True, slots=True)
class _Task:
    network: Network
    graph: Graph
    collective: Collective
    root: int | None

    @classmethod
    def of(cls, network: Network, collective: str, root: int | str) -> "_Task":
        kind = find_collective(collective)
        rank = network.rank_of(root)
        graph = Graph.of(network)
        check_plannable(graph)
        return cls(network, graph, kind, rank if kind.rooted else None)


def plan(
    network: NetworkSource,
    collective: str = "all-reduce",
    *,
    root: int | str = 0,
    algorithm: str = "trees",
    bandwidth: str | float | None = None,
    size: int | str | None = None,
    time_limit: float | None = None,
    progress: Callback | None = None,
) -> Plan:
    """Plan a collective on a network: a shape, a file, a mapping or a `Network`.

    `root`, a rank's number or name, matters to broadcast, reduce, gather and scatter.
    `bandwidth` serves where the network gives none. Raises `InputError` for bad input.
    """
    build = ALGORITHMS.get(str(algorithm).strip().lower())
    if build is None:
        raise InputError(
            f"unknown algorithm {show(algorithm)}; choose from {', '.join(ALGORITHMS)}"
        )
    return build(_Task.of(load_network(network, bandwidth), collective, root))


def ring_rate(network: NetworkSource, collective: str = "all-reduce", root: int | str = 0) -> float:
    """Return the rate of `plan(..., algorithm="ring")` without the work of finding its bounds."""
    return _bare_ring(_Task.of(load_network(network), collective, root)).rate


def _pack(task: _Task) -> Plan:
    graph, collective, root = task.graph, task.collective, task.root
    empty = Plan(collective.name, task.network, root, math.inf, ())
    inside = lifting.HostTree(
        1.0, 0, () if collective.inward else None, () if collective.outward else None
    )
    trees, paths = [inside], lifting.HostPaths()
    if graph.host_count > 1:
        problem, search, cut = _begin(task)
        packing = search.simplify(search.best_rate())
        empty = _certified(replace(empty, rate=packing.rate), task, search, cut)
        if isinstance(problem, TreeProblem):
            trees = lifting.host_trees(problem, packing)
        elif isinstance(problem, PathProblem):
            paths = lifting.host_paths(problem, packing)
    if collective.personal:
        table, routed = lifting.lift_paths(graph, collective, root, paths, empty.nominal_rate)
        return replace(empty, routes=table.routes(), paths=tuple(routed))
    table, lifted = lifting.lift_trees(graph, collective, root, trees)
    return replace(empty, routes=table.routes(), trees=tuple(lifted))


def _ring(task: _Task) -> Plan:
    ring = _bare_ring(task)
    if task.graph.host_count == 1:
        return ring
    _, search, cut = _begin(task)
    search.best_rate()
    return _certified(ring, task, search, cut)


def _bare_ring(task: _Task) -> Plan:
    graph, collective = task.graph, task.collective
    if collective.personal:
        raise InputError(f"there is no ring algorithm for {collective.name}; use 'trees'")
    table, trees = ring_trees(graph, find_ring(graph), collective, task.root)
    shares = Plan(
        collective.name, task.network, task.root, math.inf, table.routes(), trees, algorithm="ring"
    )
    if graph.host_count == 1:
        return shares
    rate = 1 / float((arc_loads(shares) / graph.capacity).max())
    return replace(shares, rate=rate, trees=tuple(replace(t, rate=t.rate * rate) for t in trees))


def _begin(task: _Task) -> tuple[Problem, Search, set[int]]:
    graph, collective, root = task.graph, task.collective, task.root
    cut = tightest_cut(graph, collective, root)
    leaving = np.isin(graph.tails, list(cut)) & ~np.isin(graph.heads, list(cut))
    problem = (PathProblem if collective.personal else TreeProblem)(graph, collective, root)
    return (
        problem,
        Search(problem, leaving.astype(np.float64), cut_bound(graph, collective, root, cut)),
        cut,
    )


def _certified(plan: Plan, task: _Task, search: Search, cut: set[int]) -> Plan:
    prices = search.prices
    if task.collective.personal and task.root is None:
        cut = sparsest_cut(task.graph, prices, [cut])
    priced = zip(task.network.arcs, prices.tolist(), strict=True)
    certificate = Certificate(
        prices={arc: price for arc, price in priced if price > 0},
        cut=tuple(sorted(task.graph.nodes[vertex] for vertex in cut)),
    )
    plan = replace(plan, certificate=certificate)
    # Rounding must not leave the rate a hair over its own bound.
    at_bound = math.isclose(plan.rate, plan.tree_bound, rel_tol=1e-12)
    return replace(plan, rate=plan.tree_bound) if at_bound else plan


ALGORITHMS: dict[str, Callable[[_Task], Plan]] = {"trees": _pack, "ring": _ring}
