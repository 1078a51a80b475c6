"""What the classical algorithms need to know of a network: its servers, its grid, its ports."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from allsum.network import Network
from allsum.network.graph import Floats, Graph, Ints
from allsum.planning.classical.cost_model import CostModel
from allsum.planning.classical.ring import HostRing, find_ring, spread_cycles
from allsum.planning.classical.servers import FABRIC, find_owners, find_servers, nearest_fabric
from allsum.planning.classical.torus import find_torus, flatten_to_two

# What a message costs beyond the links' latency. It only weighs one grid against another.
MESSAGE_S = 10e-6
MAX_RAILS = 128
MOST_CABLED_RANKS = 32  # In a server whose cables are searched for several rings.


@dataclass(frozen=True, eq=False)
class ServerLayout:
    """A network as servers of equally many ranks."""

    network: Network
    graph: Graph

    @cached_property
    def ring(self) -> HostRing:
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
        graph, groups = self.graph, defaultdict(list)
        for host in self.ring.order:
            groups[self._groups[host]].append(host)
        size = math.gcd(*(int(graph.weights[hosts].sum()) for hosts in groups.values()))
        # The same place in each server should be on the same rail.
        rails = defaultdict(list, nearest_fabric(graph, self._owners))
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

    def model(self, size_bytes: int) -> CostModel:
        """Return the cost model of the network, from its median server."""
        count, gpus = self.servers.shape
        if self.graph.host_count == 1:
            return CostModel(count, gpus, size_bytes, MESSAGE_S, 0.0)
        arcs = list(self.network.arcs.values())
        # A path through a switch has two links.
        links = 1 + (self._owners[self.graph.heads[self._exits]] < 0)
        latency = float(np.median([arcs[arc][0].latency for arc in self._exits] * links))
        ports = min(self.ports, 2)
        beta = ports / self._typical(self.graph.capacity)
        return CostModel(count, gpus, size_bytes, latency + MESSAGE_S, beta, ports)

    @cached_property
    def rails(self) -> list[list[Floats]]:
        """Ways to give each copy of an algorithm one port of every host, or of every server.

        A copy gets the arcs' capacities, with zero on the other ports.
        """
        grouped = len(set(self._groups)) < self.graph.host_count
        levels = [self._hosts, self._owners] if grouped else [self._hosts]
        return [rails for owners in levels if len(rails := self._rails(owners)) > 1]

    @cached_property
    def channels(self) -> int:
        """How many copies of an algorithm spread evenly over every server's NICs and hosts."""
        graph, owners = self.graph, self._all_owners
        exits = _exits(graph, owners)
        ends = zip(owners[graph.tails[exits]], owners[graph.heads[exits]], strict=True)
        nics = set(Counter(ends).values())
        if nics <= {1}:
            return 1
        count = math.lcm(*nics, *Counter(self._groups).values())
        return count if count <= MAX_RAILS else min(max(nics), MAX_RAILS)

    @cached_property
    def inner_cycles(self) -> list[list[int]]:
        """Cycles of the places in a server that together spread the load over its own cables.

        There are none unless the ranks of a server are cabled to each other, as by NVLink or xGMI.
        """
        graph, count = self.graph, self.servers.shape[1]
        places = np.full(graph.size, -1)
        places[[graph.vertices[rank] for rank in self.servers[0]]] = np.arange(count)
        tails, heads = places[graph.tails], places[graph.heads]
        cables = (tails >= 0) & (heads >= 0)
        if not (cables.any() and 2 < count <= MOST_CABLED_RANKS):
            return []
        own = tuple(range(count))
        members = tuple((place,) for place in own)
        server = Graph(own, members, own, tails[cables], heads[cables], graph.capacity[cables])
        return spread_cycles(server)

    def least_busiest(self, loads: Floats) -> float:
        """Return the busiest arc's use if each host and server spread its load over its links."""
        graph, uses = self.graph, []
        for owners in (self._hosts, self._all_owners):
            exits = _exits(graph, owners)
            whose = owners[graph.tails[exits]]
            uses += [np.bincount(whose, loads[exits]) / np.bincount(whose, graph.capacity[exits])]
        return float(np.concatenate(uses).max())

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
        return find_servers(self.graph)

    @cached_property
    def _all_owners(self) -> Ints:
        """For each vertex, its server's place on the ring, or `FABRIC`."""
        in_order = dict.fromkeys(self._groups[host] for host in self.ring.order)
        rows = {group: row for row, group in enumerate(in_order)}
        return find_owners(self.graph, [rows[group] for group in self._groups])

    @cached_property
    def _owners(self) -> Ints:
        """The same, but where servers are single hosts, every switch counts as shared."""
        grouped = len(set(self._groups)) < self.graph.host_count
        return np.where(grouped | (self._hosts != FABRIC), self._all_owners, FABRIC)

    @cached_property
    def _hosts(self) -> Ints:
        """Each vertex's owner, if every host stands alone and owns no switch."""
        vertices = np.arange(self.graph.size)
        return np.where(vertices < self.graph.host_count, vertices, FABRIC)

    @cached_property
    def _exits(self) -> Ints:
        return _exits(self.graph, self._owners)

    def _typical(self, per_arc: Floats) -> float:
        """Return the median over servers of a sum over the arcs that leave them."""
        whose = self._owners[self.graph.tails[self._exits]]
        return float(np.median(np.bincount(whose, per_arc[self._exits], minlength=1)))


@lru_cache(maxsize=1)
def layout_of(network: Network, graph: Graph) -> ServerLayout:
    """Return the layout, which the algorithms share while they are built for one graph."""
    return ServerLayout(network, graph)


def _exits(graph: Graph, owners: Ints) -> Ints:
    """Return the arcs that lead out of a server."""
    tails, heads = owners[graph.tails], owners[graph.heads]
    return np.flatnonzero((tails != FABRIC) & (tails != heads))
