"""What the classical algorithms need to know of a network: its servers, its grid, its ports."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from allsum.network import Network
from allsum.network.graph import Floats, Graph, Ints
from allsum.planning.classical.formulas import Model
from allsum.planning.classical.ring import Ring, find_ring
from allsum.planning.classical.torus import find_torus, flatten_to_two

# What a message costs beyond the links' latency. It only weighs one grid against another.
MESSAGE_S = 10e-6
MAX_RAILS = 16
# Cables that are this many times as fast as all others lie inside servers.
_INNER_RATIO = 2.0


@dataclass(frozen=True, eq=False)
class Layout:
    """A network as servers of equally many ranks."""

    network: Network
    graph: Graph

    @cached_property
    def ring(self) -> Ring:
        """The best ring of hosts, which also says which hosts are near each other."""
        return find_ring(self.graph)

    @cached_property
    def ring_ranks(self) -> Ints:
        """The ranks in the order of the ring."""
        return np.array([rank for host in self.ring.order for rank in self.graph.members[host]])

    @cached_property
    def servers(self) -> Ints:
        """A row of ranks for each server, in the order of the ring.

        Unequal servers are cut into parts of the greatest size that divides them all.
        """
        graph, groups, rails = self.graph, defaultdict(list), defaultdict(list)
        for host in self.ring.order:
            groups[self._groups[host]].append(host)
        size = math.gcd(*(int(graph.weights[hosts].sum()) for hosts in groups.values()))
        # The same place in each server should be on the same rail.
        for tail, head in sorted(graph.arc_between):
            if self._owners[head] < 0:
                rails[tail].append(head)
        hosts = (host for each in groups.values() for host in sorted(each, key=rails.__getitem__))
        ranks = [rank for host in hosts for rank in graph.members[host]]
        return np.reshape(ranks, (-1, size if len(groups) > 1 else 1))

    @cached_property
    def torus(self) -> Ints | None:
        """The rows of `servers` with an axis for each dimension, if their cables form a torus."""
        if len(self.servers) != len(set(self._groups)):
            return None
        tails, heads = self._owners[self.graph.tails], self._owners[self.graph.heads]
        cables = (tails >= 0) & (heads >= 0) & (tails != heads)
        arcs = zip(tails[cables].tolist(), heads[cables].tolist(), strict=True)
        return find_torus(len(self.servers), arcs)

    @cached_property
    def grid(self) -> Ints | None:
        """The torus in two dimensions, the shorter first."""
        return None if self.torus is None else flatten_to_two(self.torus)

    @cached_property
    def ports(self) -> int:
        """The number of links that leave a typical server."""
        links = np.array([len(links) for links in self.network.arcs.values()])
        return max(int(self._typical(links.astype(np.float64))), 1)

    def model(self, size_bytes: int) -> Model:
        """Return the textbook's view of the network: its typical server."""
        count, gpus = self.servers.shape
        if self.graph.host_count == 1:
            return Model(count, gpus, size_bytes, MESSAGE_S, 0.0)
        arcs = list(self.network.arcs.values())
        # A way through a switch has two links.
        links = 1 + (self._owners[self.graph.heads[self._exits]] < 0)
        latency = float(np.median([arcs[arc][0].latency for arc in self._exits] * links))
        ports = min(self.ports, 2)
        beta = ports / self._typical(self.graph.capacity)
        return Model(count, gpus, size_bytes, latency + MESSAGE_S, beta, ports)

    @cached_property
    def rails(self) -> list[list[Floats]]:
        """Ways to give each copy of an algorithm one port of every host, or of every server.

        A copy gets the arcs' capacities, with zero on the other ports.
        """
        hosts = np.arange(self.graph.size)
        hosts[self.graph.host_count :] = -1
        grouped = len(set(self._groups)) < self.graph.host_count
        levels = [hosts, self._owners] if grouped else [hosts]
        return [rails for owners in levels if len(rails := self._rails(owners)) > 1]

    def _rails(self, owners: Ints) -> list[Floats]:
        graph = self.graph
        places, counts = np.full(len(graph.capacity), -1), []
        for near, far in ((graph.tails, graph.heads), (graph.heads, graph.tails)):
            ports = np.flatnonzero((owners[near] >= 0) & (owners[far] < 0))
            ports = ports[np.lexsort((near[ports], far[ports], owners[near[ports]]))]
            whose = owners[near[ports]]
            places[ports] = np.arange(len(ports)) - np.searchsorted(whose, whose)
            counts.append(np.bincount(whose, minlength=owners.max() + 1).min())
        count = min(*counts, MAX_RAILS)
        return [graph.capacity * ((places < 0) | (places % count == rail)) for rail in range(count)]

    @cached_property
    def _groups(self) -> list[int]:
        """For each host, a number that it shares with the other hosts of its server."""
        graph = self.graph
        if graph.weights.max() == 1:
            for keys in _groupings(graph):
                numbers: dict[Hashable, int] = {}
                groups = [numbers.setdefault(key, len(numbers)) for key in keys]
                if len(numbers) > 1 and min(Counter(groups).values()) > 1:
                    return groups
        return list(range(graph.host_count))

    @cached_property
    def _owners(self) -> Ints:
        """For each vertex, its server's place on the ring, or -1 for a shared switch."""
        graph = self.graph
        owners = np.full(graph.size, -1)
        in_order = dict.fromkeys(self._groups[host] for host in self.ring.order)
        rows = {group: row for row, group in enumerate(in_order)}
        owners[: graph.host_count] = [rows[group] for group in self._groups]
        if len(rows) < graph.host_count:
            served = defaultdict(set)
            for host, switch in graph.arc_between:
                if host < graph.host_count <= switch:
                    served[switch].add(owners[host])
            for switch, servers in served.items():
                owners[switch] = servers.pop() if len(servers) == 1 else -1
        return owners

    @cached_property
    def _exits(self) -> Ints:
        tails, heads = self._owners[self.graph.tails], self._owners[self.graph.heads]
        return np.flatnonzero((tails >= 0) & (tails != heads))

    def _typical(self, per_arc: Floats) -> float:
        """Return the median over servers of a sum over the arcs that leave them."""
        whose = self._owners[self.graph.tails[self._exits]]
        return float(np.median(np.bincount(whose, per_arc[self._exits], minlength=1)))


@lru_cache(maxsize=1)
def layout_of(network: Network, graph: Graph) -> Layout:
    """Return the layout, which the algorithms share while they are built for one graph."""
    return Layout(network, graph)


def _groupings(graph: Graph) -> Iterator[Iterable[Hashable]]:
    """Yield, likeliest first, keys that are equal for the hosts that may form a server."""
    hosts, capacity = graph.host_count, graph.capacity.tolist()
    switches: list[dict[int, float]] = [{} for _ in range(hosts)]
    for (tail, head), arc in graph.arc_between.items():
        if tail < hosts <= head:
            switches[tail][head] = capacity[arc]
    # A switch that every host is on, such as a rail, sets none apart.
    common = set(switches[0]).intersection(*switches)
    own = [{s: speed for s, speed in each.items() if s not in common} for each in switches]
    if all(own):
        yield map(frozenset, own)
        yield (max(each, key=each.__getitem__) for each in own)
    torus = find_torus(hosts, (arc for arc in graph.arc_between if max(arc) < hosts))
    if torus is not None and torus.ndim > 1:
        return  # Its fastest dimension is still a dimension.
    speeds = np.unique(graph.capacity)
    for gap in np.flatnonzero(speeds[1:] >= _INNER_RATIO * speeds[:-1])[::-1]:
        yield _components(graph, speeds[gap + 1])[:hosts]


def _components(graph: Graph, width: float) -> list[int]:
    leaders = list(range(graph.size))

    def leader(vertex: int) -> int:
        while leaders[vertex] != vertex:
            leaders[vertex] = vertex = leaders[leaders[vertex]]
        return vertex

    wide = graph.capacity >= width
    for tail, head in zip(graph.tails[wide].tolist(), graph.heads[wide].tolist(), strict=True):
        leaders[leader(tail)] = leader(head)
    return [leader(vertex) for vertex in range(graph.size)]
