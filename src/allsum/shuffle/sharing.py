"""Divides the links among the groups of one step, so that each can plan alone. Pure.

One linear programme packs spanning trees for all the groups at once, at the highest rate that all
can reach. Its columns are generated: under the links' prices, a group's cheapest tree is a minimum
spanning tree of the cheapest paths between its hosts. A link is then divided as it is loaded.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from allsum.network import Network
from allsum.network.graph import Floats, Graph, Ints
from allsum.runtime.routing.table import RoutingTable
from allsum.shuffle.schedule import Partition

Ends = tuple[int, int]  # Two hosts or switches, the lower first.
Claim = tuple[int, int, int, float]  # A link's ends, a group's number, and its share of the link.

_ROUNDS = (4, 300)
_MOST_WORK = 1 << 24  # In arcs that shortest-path searches visit.
_DETOUR_COST = 1e-3  # The part of the rate that is worth giving up to halve all routes.
_WIDEST = 1e6  # Times the slowest link. The solver cannot tell more from no limit.
_TOLERANCE = 1e-7


def claim_links(network: Network, partition: Partition) -> list[Claim]:
    """Return the groups' shares of every link that one of them needs."""
    graph = Graph.of(network)
    hosts = {
        number: spanned
        for number, group in enumerate(partition)
        if len(spanned := sorted({graph.vertices[rank] for rank in group})) > 1
    }
    if len(hosts) < 2:
        return []
    arcs = list(network.arcs)
    loads: dict[Ends, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for number, rate, tree in _pack(graph, hosts):
        for arc in tree:
            loads[min(arcs[arc]), max(arcs[arc])][number] += rate
    return [
        (*ends, number, load / sum(users.values()))
        for ends, users in loads.items()
        for number, load in users.items()
    ]


def shares_of(
    network: Network, partition: Partition, claims: Sequence[Claim], number: int
) -> dict[Ends, float]:
    """Return one group's share of each link that it may use.

    A link that nobody claims is divided evenly among the groups that are on both its ends. All
    count as being on a switch, and on a host that sends nothing in this step.
    """
    spans = ({network.hosts[rank] for rank in group} for group in partition)
    senders = {group: hosts for group, hosts in enumerate(spans) if len(hosts) > 1}
    on_host: dict[int, set[int]] = defaultdict(set)
    for group, hosts in senders.items():
        for host in hosts:
            on_host[host].add(group)
    shares = {(a, b): share for a, b, group, share in claims if group == number}
    everyone = set(senders)
    for a, b in {(min(arc), max(arc)) for arc in network.arcs} - {claim[:2] for claim in claims}:
        if number in (users := on_host.get(a, everyone) & on_host.get(b, everyone)):
            shares[a, b] = 1 / len(users)
    return shares


class SharedFabric(RoutingTable):
    """A routing on which plans see only a share of each link, by the job's hosts and switches."""

    def __init__(self, whole: RoutingTable, shares: dict[Ends, float]) -> None:
        super().__init__(whole.paths, whole.ranks, whole.lost)
        self._shares = shares

    def network_for(self, members: Sequence[int]) -> tuple[Network, Sequence[int]]:
        network, meaning = super().network_for(members)
        links = tuple(
            replace(link, bandwidth=max(link.bandwidth * share, 1.0))
            for link in network.links
            for a, b in [sorted((meaning[link.source], meaning[link.target]))]
            if (share := self._shares.get((a, b)))
        )
        return replace(network, links=links), meaning


def _pack(graph: Graph, hosts: dict[int, list[int]]) -> list[tuple[int, float, list[int]]]:
    """Return trees as their group, their rate and the arcs that they cross."""
    arc_count = len(graph.capacity)
    solver = _begin(np.minimum(graph.capacity / graph.capacity.min(), _WIDEST), len(hosts))
    trees: list[tuple[int, list[int]]] = []
    prices, worths = graph.capacity.min() / graph.capacity, np.full(len(hosts), np.inf)
    hop_cost, rates = 0.0, []
    for _ in range(int(np.clip(_MOST_WORK // (graph.host_count * arc_count), *_ROUNDS))):
        cheapest = _pricer(graph, prices + hop_cost)
        offers = [cheapest(spanned) for spanned in hosts.values()]
        hop_cost = hop_cost or _DETOUR_COST / sum(map(len, offers))
        known = len(trees)
        for row, (number, tree) in enumerate(zip(hosts, offers, strict=True)):
            if prices[tree].sum() + hop_cost * len(tree) < worths[row] - _TOLERANCE:
                rows, counts = np.unique([*tree, arc_count + row], return_counts=True)
                counts[-1] = -1
                solver.addCol(hop_cost * len(tree), 0, np.inf, len(rows), rows, counts)
                trees.append((number, tree))
        if len(trees) == known:
            break
        solver.run()
        solution = solver.getSolution()
        prices, worths = np.split(np.abs(solution.row_dual), [arc_count])
        rates = solution.col_value[1:]
    return [
        (number, rate, tree)
        for (number, tree), rate in zip(trees, rates, strict=True)
        if rate > _TOLERANCE
    ]


def _begin(capacity: Floats, groups: int) -> Any:
    """Return a solver with a row for each arc and each group, and the common rate as a column."""
    import highspy

    solver: Any = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    limits = np.append(capacity, np.zeros(groups))
    solver.addRows(len(limits), np.full(len(limits), -np.inf), limits, 0, [], [], [])
    solver.addCol(-1, 0, np.inf, groups, np.arange(len(capacity), len(limits)), np.ones(groups))
    return solver


def _pricer(graph: Graph, prices: Floats) -> Callable[[list[int]], list[int]]:
    """Return what finds the arcs of the cheapest tree on some hosts, up it and down it."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    opposite = graph.opposite
    if opposite is not None:  # Come back the same way, so that both directions are shared alike.
        prices = (prices + prices[opposite]) / 2
    ends = graph.tails.astype(np.int32), graph.heads.astype(np.int32)
    costs, before = dijkstra(
        csr_array((prices, ends), (graph.size,) * 2),
        indices=range(graph.host_count),
        return_predecessors=True,
    )

    def path(source: int, target: int) -> list[int]:
        arcs = []
        while target != source:
            arcs.append(graph.arc_between[before[source, target], target])
            target = before[source, target]
        return arcs

    def cheapest(hosts: list[int]) -> list[int]:
        one_way, arcs = costs[np.ix_(hosts, hosts)], []
        for a, b in _spanning_tree(one_way + one_way.T):
            there = path(hosts[a], hosts[b])
            arcs += there
            arcs += path(hosts[b], hosts[a]) if opposite is None else opposite[there].tolist()
        return arcs

    return cheapest


def _spanning_tree(costs: Floats) -> Ints:
    from scipy.sparse.csgraph import minimum_spanning_tree

    # SciPy takes a tiny entry for no edge. Raising all alike leaves the best tree as it is.
    return np.transpose(minimum_spanning_tree(costs + 1).nonzero())
