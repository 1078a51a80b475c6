"""Paths for a fixed set of hops between hosts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from allsum.cancellation import check_cancelled
from allsum.network.graph import Floats, Graph, Ints
from allsum.plans.cheapest import native_graph

# A search for a detour may cross every arc, so detours are tried up to this many hops times arcs.
_DETOUR_WORK = 2**22
_SECOND_PASS_HOPS = 2**13


@dataclass(frozen=True, eq=False)
class Routing:
    """The arcs of each hop's path, and the load that they put on each arc."""

    paths: Sequence[Sequence[int]]
    loads: Floats
    busiest: float  # The most load for its capacity on any arc.

    @classmethod
    def of(cls, graph: Graph, paths: Sequence[Sequence[int]], loads: Floats) -> "Routing":
        """Add up `loads`, which has an entry for each path."""
        arcs = np.fromiter(itertools.chain.from_iterable(paths), np.intp)
        weights = np.repeat(loads, [len(path) for path in paths])
        total = np.bincount(arcs, weights, len(graph.capacity)).astype(np.float64)
        return cls(paths, total, float((total / graph.capacity).max(initial=0.0)))


def routings(
    graph: Graph, sources: Ints, targets: Ints, loads: Floats, capacity: Floats | None = None
) -> Iterator[Routing]:
    """Yield a routing on shortest paths and then, if that is affordable, one with detours.

    `capacity` replaces the graph's, and closes an arc with a zero. If a hop is left without a
    path, nothing is yielded.
    """
    capacity = graph.capacity if capacity is None else capacity
    router = native_graph(graph)
    passes = 1 + (len(loads) <= _SECOND_PASS_HOPS)
    apart = np.count_nonzero(sources != targets)
    for detours in (False, True) if apart * len(capacity) <= _DETOUR_WORK else (False,):
        check_cancelled()
        paths = router.route_hops(capacity, sources, targets, loads, detours, passes)
        if sum(map(bool, paths)) == apart:
            yield Routing.of(graph, paths, loads)
