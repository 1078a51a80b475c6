"""What a plan does to a network: the load on each arc, and the depth of its trees."""

import itertools

import numpy as np

from allsum.network import Network
from allsum.network.graph import Floats, Graph, Route
from allsum.plans.model import Plan
from allsum.plans.walk import walk


def arcs_of(graph: Graph, route: Route) -> list[int]:
    """Return the arcs that a route crosses. A missing one raises `KeyError` with its ends."""
    steps = itertools.pairwise(graph.vertices[node] for node in route)
    return [graph.arc_between[step] for step in steps if step[0] != step[1]]


def arc_latencies(network: Network) -> Floats:
    """Return each arc's latency. Parallel links all carry frames, so the slowest counts."""
    return np.array([max(link.latency for link in arc) for arc in network.arcs.values()], float)


def route_loads(plan: Plan) -> Floats:
    """Return the bytes per second that the plan sends along each of its routes."""
    loads = np.zeros(len(plan.routes))
    for runs in plan.forest.phases.values():
        loads += np.bincount(runs.route, plan.forest.totals(runs), len(loads))
    for path in plan.paths:
        loads[path.route] += path.rate
    return loads


def arc_loads(plan: Plan) -> Floats:
    """Return the bytes per second that the plan puts on each arc of `plan.graph`."""
    return plan.route_arrays.spread(route_loads(plan), len(plan.graph.capacity))


def longest_ways(plan: Plan, lengths: Floats) -> Floats:
    """Return the longest way through each tree or path, given the length of each route."""
    if plan.paths:
        return lengths[[path.route for path in plan.paths]]
    heights = (walk(plan, phase, lengths).heights for phase in plan.forest.phases)
    return sum(heights, np.zeros(len(plan.trees)))


def depth(plan: Plan) -> int:
    """Return the most times that a byte is passed on between hosts, reduce and broadcast added."""
    relays = (plan.graph.heads < plan.graph.host_count).astype(np.float64)
    return int(longest_ways(plan, plan.route_arrays.sums(relays)).max(initial=0.0))
