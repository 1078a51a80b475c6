"""Dijkstra's algorithm, for any graph and any cost that never falls along a path.

It needs only the standard library. For searches from many sources over a `Graph` with a price on
each arc, `allsum.plans.cheapest` runs the native one.
"""

import heapq
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

Cost = TypeVar("Cost", bound=Any)  # Anything ordered: a number, a tuple.
Edge = TypeVar("Edge")


class ShortestPaths(Generic[Cost, Edge]):
    """The cheapest paths from `source`, whose own cost is `start`.

    `edges(node, costs)` yields, for each edge out of `node`: its far end, the total cost of getting
    there by this edge, and a label for `path_to`. `costs[node]` is final; the other entries are the
    best so far. Of equally cheap paths the first found wins, and lower nodes are expanded first.
    With a `target` the search stops there, and only that node's results are final.
    """

    def __init__(
        self,
        source: int,
        start: Cost,
        edges: Callable[[int, Mapping[int, Cost]], Iterable[tuple[int, Cost, Edge]]],
        target: int | None = None,
    ) -> None:
        costs = {source: start}
        last: dict[int, tuple[int, Edge]] = {}
        heap = [(start, source)]
        while heap and not (target in costs and costs[target] <= heap[0][0]):
            cost, node = heapq.heappop(heap)
            if cost > costs[node]:
                continue
            for neighbour, total, edge in edges(node, costs):
                if neighbour not in costs or total < costs[neighbour]:
                    costs[neighbour], last[neighbour] = total, (node, edge)
                    heapq.heappush(heap, (total, neighbour))
        self.costs: Mapping[int, Cost] = costs  # Of every node that was reached.
        self._last = last

    def path_to(self, node: int) -> list[Edge]:
        """Return the labels of the edges from the source, or none if `node` was not reached."""
        path = []
        while node in self._last:
            node, edge = self._last[node]
            path.append(edge)
        return path[::-1]
