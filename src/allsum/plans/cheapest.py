"""The cheapest paths and trees when every arc has a price."""

from dataclasses import dataclass

import numpy as np

from allsum.network.graph import Floats, Graph, Ints


@dataclass(frozen=True, eq=False)
class CheapestPaths:
    """From each host to each vertex: the least cost, and the last arc of a path with that cost."""

    graph: Graph
    cost: Floats
    last_arc: Ints

    @property
    def between_hosts(self) -> Floats:
        """The costs from host to host."""
        return self.cost[:, : self.graph.host_count]

    def arcs(self, sources: Ints, targets: Ints) -> Ints:
        """Return each path's arcs along a new last axis, from the target back, padded with -1."""
        steps = []
        arc = self.last_arc[sources, targets]
        while (arc >= 0).any():
            steps.append(arc)
            arc = np.where(arc >= 0, self.last_arc[sources, self.graph.tails[arc]], -1)
        return np.stack(steps or [arc], axis=-1)


def cheapest_paths(graph: Graph, prices: Floats, hosts_relay: bool) -> CheapestPaths:
    """Run Bellman-Ford from all hosts at once. Of equally cheap paths, the shortest wins."""
    hosts = graph.host_count
    cost = np.full((graph.size, hosts), np.inf)
    last_arc = np.full((graph.size, hosts), -1, dtype=np.intp)
    cost[np.arange(hosts), np.arange(hosts)] = 0.0
    first = np.flatnonzero(graph.tails < hosts)
    cost[graph.heads[first], graph.tails[first]] = prices[first]
    last_arc[graph.heads[first], graph.tails[first]] = first

    # No two arcs of a layer share a head, so a whole layer can be relaxed in one step.
    onward = np.flatnonzero(hosts_relay | (graph.tails >= hosts))
    onward = onward[np.argsort(graph.heads[onward], kind="stable")]
    position = np.arange(len(onward)) - np.searchsorted(graph.heads[onward], graph.heads[onward])
    layers = [onward[position == layer] for layer in range(position.max(initial=-1) + 1)]
    while True:
        before = cost.copy()
        for arcs in layers:
            heads = graph.heads[arcs]
            offer = before[graph.tails[arcs]] + prices[arcs, None]
            known = cost[heads]
            last_arc[heads] = np.where(offer < known, arcs[:, None], last_arc[heads])
            cost[heads] = np.minimum(offer, known)
        if not (cost < before).any():
            return CheapestPaths(graph, cost.T, last_arc.T)


def entry_fees(cost: Floats) -> Floats:
    """Solve the dual of the minimum arborescence problem for every root at once.

    Edmonds' algorithm contracts a strongly connected graph into nested sets, each with a fee that
    any edge into it must pay. Returns, for a root r and a vertex v, the fees of the sets that hold
    v but not r. The last column is for all sets without r: the cheapest tree away from r.
    """
    count = len(cost)
    fees = np.zeros((count + 1, count))
    into = cost.T.copy()
    np.fill_diagonal(into, np.inf)
    outside = 1.0 - np.eye(count)
    members = [[vertex] for vertex in range(count)]
    chain = [0]
    while len(members[current := chain[-1]]) < count:
        source = int(into[current].argmin())
        if fee := into[current, source]:
            into[current] -= fee
            fees[[*members[current], count]] += fee * outside[current]
        if source not in chain:
            chain.append(source)
            continue
        while (merged := chain[-1]) != source:
            chain.pop()
            np.minimum(into[source], into[merged], out=into[source])
            np.minimum(into[:, source], into[:, merged], out=into[:, source])
            into[:, merged] = np.inf
            outside[source] *= outside[merged]
            members[source] += members[merged]
        into[source, source] = np.inf
    return fees.T


def cheapest_trees(cost: Floats) -> Floats:
    """Return, for each root, the least cost of a spanning tree directed away from it."""
    return entry_fees(cost)[:, -1]
