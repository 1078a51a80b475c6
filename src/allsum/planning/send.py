"""Routes for a message from one rank to another."""

import math

import numpy as np

from allsum.errors import InputError
from allsum.network import NetworkSource, load_network
from allsum.network.graph import Graph, Route
from allsum.planning.flow_paths import flow_paths

NEGLIGIBLE = 1e-9


def plan_send(
    network: NetworkSource, source: int | str, target: int | str
) -> list[tuple[float, Route]]:
    """Return a maximum flow as (bytes per second, route) pairs, fastest first.

    Short routes are filled first. Two ranks of one machine get a single route with an infinite
    rate.
    """
    network = load_network(network)
    source, target = network.rank_of(source), network.rank_of(target)
    if source == target:
        raise InputError(f"rank {network.ranks[source]!r} needs no route to itself")
    graph = Graph.of(network)
    start, end = graph.vertices[source], graph.vertices[target]
    if start == end:
        return [(math.inf, graph.route(source, [start], target))]
    supply = np.zeros(graph.size)
    supply[start] = graph.capacity[graph.tails == start].sum()
    paths = list(flow_paths(graph, graph.capacity, supply, end))
    least = NEGLIGIBLE * sum(rate for _, rate, _ in paths)
    routes = [
        (rate, graph.route(source, [start, *graph.heads[arcs].tolist()], target))
        for _, rate, arcs in paths
        if rate > least
    ]
    return sorted(routes, key=lambda pair: (-pair[0], len(pair[1]), pair[1]))
