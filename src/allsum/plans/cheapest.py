"""The cheapest paths and trees when every arc has a price."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allsum._core import planning as native
from allsum.network.graph import Floats, Graph, Ints, Route


@dataclass(frozen=True, eq=False)
class CheapestPaths:
    """From each source to each vertex: the least cost, and the last arc of such a path."""

    graph: Graph
    cost: Floats
    last_arc: NDArray[np.int32]

    @property
    def between_hosts(self) -> Floats:
        """The costs from source to host."""
        return self.cost[:, : self.graph.host_count]

    def arcs(self, sources: Ints, targets: Ints) -> Ints:
        """Return each path's arcs along a new last axis, from the target back, padded with -1."""
        steps = []
        arc = self.last_arc[sources, targets]
        while (arc >= 0).any():
            steps.append(arc)
            arc = np.where(arc >= 0, self.last_arc[sources, self.graph.tails[arc]], -1)
        return np.stack(steps or [arc], axis=-1).astype(np.intp)

    def vertices(self, source: int, target: int) -> Route:
        """Return the vertices of one path, with both ends. `source` indexes the sources."""
        path, last_arc, tails = [target], self.last_arc[source], self.graph.tails
        while (arc := last_arc.item(path[-1])) >= 0:
            path.append(tails.item(arc))
        return tuple(reversed(path))


def native_graph(graph: Graph) -> native.NativeGraph:
    """Copy the graph's arcs for the native code."""
    return native.NativeGraph(graph.host_count, graph.size, graph.tails, graph.heads)


def cheapest_paths(
    graph: Graph, prices: Floats, hosts_relay: bool, sources: Ints | None = None
) -> CheapestPaths:
    """Search from `sources`, or else from every host. Of equal costs the fewest arcs win."""
    sources = np.arange(graph.host_count) if sources is None else sources
    cost, last_arc = native_graph(graph).cheapest_paths(prices, hosts_relay, sources)
    return CheapestPaths(graph, cost.reshape(-1, graph.size), last_arc.reshape(-1, graph.size))


def cheapest_trees(graph: Graph, prices: Floats) -> Floats:
    """Return, for each host, the least cost of a tree from it to all hosts.

    An edge is a path through switches and pays for all of it, since a switch cannot copy.
    """
    return native_graph(graph).cheapest_trees(prices)
