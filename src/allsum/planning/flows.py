"""Flows in a graph."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

from allsum.cancellation import check_cancelled
from allsum.network.graph import Floats, Graph
from allsum.plans.cheapest import native_graph


class Residual:
    """The room left by a flow. Edge 2a runs along arc a, and edge 2a + 1 takes flow back."""

    def __init__(self, graph: Graph) -> None:
        self.tails = [end for pair in graph.arc_between for end in pair]
        self.into: list[list[int]] = [[] for _ in range(graph.size)]
        for edge in range(len(self.tails)):
            self.into[self.tails[edge ^ 1]].append(edge)
        self.room = [room for capacity in graph.capacity.tolist() for room in (capacity, 0.0)]

    def push(self, edges: list[int], limit: float = math.inf) -> float:
        """Send as much as fits along `edges`, up to `limit`, and return the amount."""
        amount = min([limit, *(self.room[edge] for edge in edges)])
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


def drain(
    graph: Graph, capacity: Floats, supply: Floats, sink: int
) -> Iterator[tuple[int, float, list[int]]]:
    """Send each vertex's `supply` to `sink`, and yield the paths: source, amount and arcs."""
    flow: list[float] = native_graph(graph).drained_flow(capacity, supply, sink).tolist()
    heads: list[int] = graph.heads.tolist()
    leaving: list[list[int]] = [[] for _ in range(graph.size)]
    for arc, tail in enumerate(graph.tails.tolist()):
        leaving[tail].append(arc)

    def take(arcs: list[int], limit: float) -> float:
        amount = min(limit, *(flow[arc] for arc in arcs))
        for arc in arcs:
            flow[arc] -= amount
        return amount

    for source, left in enumerate(supply.tolist()):
        check_cancelled()
        passed, arcs = [source], list[int]()
        while left > supply[source] * 1e-12:
            arc = max(leaving[passed[-1]], key=flow.__getitem__)
            if flow[arc] <= 0:
                if not arcs:
                    break
                take(arcs[-1:], math.inf)  # Rounding has left a dead end.
            elif heads[arc] == sink:
                amount = take([*arcs, arc], left)
                left -= amount
                yield source, amount, [*arcs, arc]
            elif heads[arc] in passed:
                take([*arcs[passed.index(heads[arc]) :], arc], math.inf)
            else:
                passed.append(heads[arc])
                arcs.append(arc)
                continue
            passed, arcs = [source], []


class PathFinder:
    """Dijkstra's algorithm for one pair of vertices at a time, over `arcs` or else all arcs."""

    def __init__(self, graph: Graph, arcs: Iterable[int] | None = None) -> None:
        self._tails: list[int] = graph.tails.tolist()
        self._leaving: list[list[tuple[int, int]]] = [[] for _ in range(graph.size)]
        heads: list[int] = graph.heads.tolist()
        for arc in range(len(heads)) if arcs is None else arcs:
            self._leaving[self._tails[arc]].append((arc, heads[arc]))

    def cheapest(self, source: int, target: int, cost: Callable[[int], float]) -> list[int]:
        """Return the arcs of the path of least total `cost`; none if every path's is infinite."""
        best, last_arc = {source: 0.0}, {source: -1}
        heap = [(0.0, source)]
        while heap and heap[0][0] < best.get(target, math.inf):
            so_far, vertex = heapq.heappop(heap)
            if so_far > best[vertex]:
                continue
            for arc, head in self._leaving[vertex]:
                if (offer := so_far + cost(arc)) < best.get(head, math.inf):
                    best[head], last_arc[head] = offer, arc
                    heapq.heappush(heap, (offer, head))
        arcs = []
        while (arc := last_arc.get(target, -1)) >= 0:
            arcs.append(arc)
            target = self._tails[arc]
        return arcs[::-1]
