"""Orders for a ring that take about as long to find as the graph takes to read.

On a duplex network, a walk around a spanning tree crosses each of its links once each way. Around a
tree of the widest links, it is as wide as any ring can be.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

from allsum.network.graph import Graph
from allsum.network.shortest_paths import ShortestPaths

_SHORTENING_STEPS = 2**21


def widest_width(graph: Graph) -> float:
    """Return the greatest width at which links lead from every host to every other."""
    return min(_widest_from_first(graph), _widest_from_first(graph.reversed))


def depth_first_order(graph: Graph, width: float) -> list[int]:
    """Return the hosts as a walk over links at least `width` wide first meets them."""
    heads = graph.heads[_walk(graph, width)].tolist()
    return [vertex for vertex in dict.fromkeys([0, *heads]) if vertex < graph.host_count]


def tree_tour(graph: Graph, width: float) -> tuple[list[int], list[list[int]]]:
    """Return an order of a duplex graph's hosts, and hops that all have `width` at once."""
    heads: list[int] = graph.heads.tolist()
    order, seen = [0], {0}
    hops: list[list[int]] = [[]]
    opposite = graph.opposite
    assert opposite is not None, "the graph is duplex"
    for arc in _walk(graph, width):
        if hops[-1] and hops[-1][-1] == opposite[arc]:
            hops[-1].pop()  # A dead end with no host in it.
        else:
            hops[-1].append(arc)
        if heads[arc] < graph.host_count and heads[arc] not in seen:
            seen.add(heads[arc])
            order.append(heads[arc])
            hops.append([])
    _shorten(graph, width, order, hops)
    return order, hops


def _widest_from_first(graph: Graph) -> float:
    leaving, capacity = graph.arcs_leaving(graph.capacity > 0), graph.capacity.tolist()

    def edges(vertex: int, costs: Mapping[int, float]) -> Iterator[tuple[int, float, int]]:
        return ((head, max(costs[vertex], -capacity[arc]), arc) for arc, head in leaving[vertex])

    costs = ShortestPaths(0, -math.inf, edges).costs
    return -max(costs[host] for host in range(graph.host_count))


def _walk(graph: Graph, width: float) -> list[int]:
    """Return the arcs of a depth-first walk from host 0, with those back up where they exist.

    It takes hosts before switches, and first those with fewest successors, which would otherwise
    be left stranded.
    """
    leaving, entering = (g.arcs_leaving(g.capacity >= width) for g in (graph, graph.reversed))
    ways_on = [len(arcs) for arcs in leaving]
    seen = [False] * graph.size
    walk: list[int] = []
    stack = [(-1, 0)]  # An arc to follow and its head; or an arc back up, and -1.
    while stack:
        arc, vertex = stack.pop()
        if vertex < 0:
            walk.append(arc)
        elif not seen[vertex]:
            seen[vertex] = True
            if arc >= 0:
                walk.append(arc)
                back = graph.arc_between.get((vertex, int(graph.tails[arc])))
                stack += [] if back is None else [(back, -1)]
            for _, tail in entering[vertex]:
                ways_on[tail] -= 1
            onward = [(h >= graph.host_count, ways_on[h], h, a) for a, h in leaving[vertex]]
            stack += [(a, h) for *_, h, a in sorted(onward, reverse=True) if not seen[h]]
    return walk


def _shorten(graph: Graph, width: float, order: list[int], hops: list[list[int]]) -> None:
    """Give each hop, longest first, the shortest path that has room for it."""
    leaving = graph.arcs_leaving(graph.capacity >= width)
    room: list[float] = (graph.capacity // width).tolist()
    for arc in itertools.chain.from_iterable(hops):
        room[arc] -= 1
    steps, target = _SHORTENING_STEPS, 0

    def edges(vertex: int, costs: Mapping[int, int]) -> Iterator[tuple[int, int, int]]:
        # Each vertex costs its place in the queue, which makes the search breadth first.
        nonlocal steps
        if target not in costs:
            steps -= len(leaving[vertex])
            yield from ((head, len(costs), arc) for arc, head in leaving[vertex] if room[arc] > 0)

    for index in sorted(range(len(hops)), key=lambda index: -len(hops[index])):
        if steps < 0 or len(hops[index]) <= 2:
            return
        for arc in hops[index]:
            room[arc] += 1
        target = order[(index + 1) % len(order)]
        hops[index] = ShortestPaths(order[index], 0, edges).path_to(target)
        for arc in hops[index]:
            room[arc] -= 1
