"""The cheapest paths from one host."""

from allsum.network.graph import Floats, Graph, Route


class PathsFrom:
    """Hosts may relay. `prices` has a positive entry for each arc."""

    def __init__(self, graph: Graph, prices: Floats, source: int) -> None:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import dijkstra

        matrix = csr_array((prices, (graph.tails, graph.heads)), shape=(graph.size, graph.size))
        _, before = dijkstra(matrix, indices=source, return_predecessors=True)
        self._before: list[int] = before.tolist()

    def to(self, vertex: int) -> Route:
        """Return the vertices on the way, with both ends."""
        path = [vertex]
        while (vertex := self._before[vertex]) >= 0:
            path.append(vertex)
        return tuple(reversed(path))
