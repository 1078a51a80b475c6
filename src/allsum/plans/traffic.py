"""What a plan does to a network: the load on each arc, the depth of its trees, its time."""

import itertools
import math

import numpy as np

from allsum.network.graph import Floats, Graph, Route
from allsum.plans.model import Edges, Plan

CHUNK_BYTES = 32 * 1024


def arcs_of(graph: Graph, route: Route) -> list[int]:
    """Return the arcs that a route crosses. A missing one raises `KeyError` with its ends."""
    steps = itertools.pairwise(graph.vertices[node] for node in route)
    return [graph.arc_between[step] for step in steps if step[0] != step[1]]


def arc_loads(plan: Plan) -> Floats:
    """Return the bytes per second that the plan puts on each arc of `plan.graph`."""
    rates = np.zeros(len(plan.routes))
    for tree in plan.trees:
        for edges in (tree.reduce, tree.broadcast):
            if edges is not None:
                rates[edges[edges >= 0]] += tree.rate
    for path in plan.paths:
        rates[path.route] += path.rate
    loads = [0.0] * len(plan.graph.capacity)
    for route, rate in zip(plan.routes, rates.tolist(), strict=True):
        for arc in arcs_of(plan.graph, route):
            loads[arc] += rate
    return np.array(loads)


def depth(plan: Plan) -> int:
    """Return the most times that a byte is passed on between hosts, reduce and broadcast added."""
    graph = plan.graph
    relays = graph.heads < graph.host_count
    hops = np.array([relays[arcs_of(graph, route)].sum() for route in plan.routes], dtype=float)
    return round(max((_longest(plan, hops)), default=0))


def estimate_time(plan: Plan, size_bytes: int) -> float:
    """Return the seconds to stream `size_bytes` at the plan's rate and to fill its pipeline.

    Filling takes as long as one chunk needs for the slowest way through a tree, paying on each
    link its latency and the chunk's time on the wire. Work inside a machine is free.
    """
    graph = plan.graph
    latency = np.array([max(link.latency for link in arc) for arc in plan.network.arcs.values()])
    largest = max(plan.rates, default=0.0)
    chunk_bytes = min(CHUNK_BYTES, size_bytes * largest / plan.nominal_rate)
    per_arc = latency + chunk_bytes / graph.capacity
    # A link that the plan barely uses never sees a whole chunk.
    carried = arc_loads(plan) * size_bytes / plan.nominal_rate
    per_arc = np.minimum(per_arc, latency + carried / graph.capacity)
    per_route = np.array([math.fsum(per_arc[arcs_of(graph, route)]) for route in plan.routes])
    return size_bytes / plan.rate + max(_longest(plan, per_route), default=0.0)


def _longest(plan: Plan, lengths: Floats) -> list[float]:
    """Return the longest way through each tree and path, given the length of each route."""
    lengths = np.append(lengths, 0.0)
    starts = np.array([*(route[0] for route in plan.routes), 0])
    ends = np.array([*(route[-1] for route in plan.routes), 0])

    def height(edges: Edges | None, root: int, inward: bool) -> float:
        if edges is None:
            return 0.0
        above, distance = (ends if inward else starts)[edges], lengths[edges]
        above[root] = root
        for _ in range(len(edges).bit_length()):
            above, distance = above[above], distance + distance[above]
        return float(distance.max())

    return [float(lengths[path.route]) for path in plan.paths] + [
        height(tree.reduce, tree.root, True) + height(tree.broadcast, tree.root, False)
        for tree in plan.trees
    ]
