"""Routes for a message from one rank to another."""

import math
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from allsum.cancellation import check_cancelled
from allsum.errors import InputError
from allsum.network import NetworkSource, load_network
from allsum.network.graph import Graph, Route
from allsum.network.shortest_paths import ShortestPaths

NEGLIGIBLE = 1e-9


def plan_send(
    network: NetworkSource, source: int | str, target: int | str
) -> list[tuple[float, Route]]:
    """Return a maximum flow as (bytes per second, route) pairs, fastest first.

    Of all maximum flows it is one that crosses the fewest links. Two ranks of one machine get a
    single route with an infinite rate.
    """
    network = load_network(network)
    source, target = network.rank_of(source), network.rank_of(target)
    if source == target:
        raise InputError(f"rank {network.ranks[source]!r} needs no route to itself")
    graph = Graph.of(network)
    start, end = graph.vertices[source], graph.vertices[target]
    if start == end:
        return [(math.inf, graph.route(source, [start], target))]
    residual = _Residual(graph)
    total = 0.0
    while paths := _shortest_augmenting_paths(residual, start, end, total * NEGLIGIBLE):
        check_cancelled()
        total += sum(map(residual.push, paths))
    flow = residual.room[1::2]
    leaving, routes = graph.arcs_leaving(np.array(flow) > 0), []

    def edges(vertex: int, costs: Mapping[int, float]) -> Iterator[tuple[int, float, int]]:
        for arc, head in leaving[vertex]:
            if flow[arc] > total * NEGLIGIBLE:
                yield head, costs[vertex] + total / flow[arc], arc

    while arcs := ShortestPaths(start, 0.0, edges, end).path_to(end):
        rate = min(flow[arc] for arc in arcs)
        for arc in arcs:
            flow[arc] -= rate
        routes.append((rate, graph.route(source, [start, *graph.heads[arcs].tolist()], target)))
    return sorted(routes, key=lambda pair: (-pair[0], len(pair[1]), pair[1]))


class _Residual:
    """The room left by a flow. Edge 2a runs along arc a, and edge 2a + 1 takes flow back."""

    def __init__(self, graph: Graph) -> None:
        self.tails = [end for pair in graph.arc_between for end in pair]
        self.into: list[list[int]] = [[] for _ in range(graph.size)]
        for edge in range(len(self.tails)):
            self.into[self.tails[edge ^ 1]].append(edge)
        self.room = [room for capacity in graph.capacity.tolist() for room in (capacity, 0.0)]

    def push(self, edges: list[int]) -> float:
        """Send as much as fits along `edges`, and return the amount."""
        amount = min(self.room[edge] for edge in edges)
        for edge in edges:
            self.room[edge] -= amount
            self.room[edge ^ 1] += amount
        return amount

    def follow(self, edge: int, onward: dict[int, int]) -> list[int]:
        """Return the path that starts with `edge` and leaves each vertex by its `onward` edge."""
        edges = []
        while edge >= 0:
            edges.append(edge)
            edge = onward[self.tails[edge ^ 1]]
        return edges


def _shortest_augmenting_paths(
    residual: _Residual, start: int, end: int, floor: float
) -> list[list[int]]:
    """Run Bellman-Ford back from `end`. Taking flow off an arc counts as minus one link."""
    length, onward = {end: 0}, {end: -1}
    queue = deque([end])
    first_edges: dict[int, int] = {}
    while queue:
        vertex = queue.popleft()
        for edge in residual.into[vertex]:
            tail, offer = residual.tails[edge], length[vertex] + (-1 if edge & 1 else 1)
            if residual.room[edge] <= floor:
                continue
            if tail == start:
                first_edges[edge] = offer
            elif offer < length.get(tail, math.inf):
                length[tail], onward[tail] = offer, edge
                queue.append(tail)
    least = min(first_edges.values(), default=0)
    return [residual.follow(edge, onward) for edge, links in first_edges.items() if links == least]
