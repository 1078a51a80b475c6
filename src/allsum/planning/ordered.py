"""Plans that add in the order of the ranks, ((x0 + x1) + x2) + ..., on any network.

Two shapes keep that order. In a *direct* plan every rank sends its input to a slice's root, which
adds them all at once. In a *chain* the sum so far goes from each rank to the next.

A reduce or reduce-scatter may so finish a slice on a rank that does not want it. That tree then has
one broadcast edge, to the rank that does. Plan files cannot say this: these plans are only run.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from allsum.cancellation import check_cancelled
from allsum.network import Network
from allsum.network.graph import Graph, Route
from allsum.planning.packing.tree_packing import packings
from allsum.plans import Plan, Tree
from allsum.plans.cheapest import CheapestPaths, cheapest_paths
from allsum.plans.collectives import Collective
from allsum.plans.forest import Edges
from allsum.plans.routes import RouteTable
from allsum.plans.traffic import arc_loads, arcs_of

# A rank's share is cut into pieces that may take different routes: the most each, and in all.
_PIECES, _PIECES_IN_ALL = 4, 128


def direct_plans(network: Network, collective: Collective, root: int) -> list[Plan]:
    """Return a plan that spreads the work, and one with as few trees as can be."""
    ranks = range(len(network.ranks))
    pieces = min(max(_PIECES_IN_ALL // len(ranks), 1), _PIECES)
    spread, few = (_Draft(network, collective, root) for _ in range(2))
    if collective.outward:
        gathering = packings(network, "all-gather")[0]
        for tree in gathering.trees:
            assert tree.broadcast is not None
            routes = [gathering.routes[edge] for edge in tree.broadcast.tolist() if edge >= 0]
            share = tree.rate / gathering.nominal_rate
            count = math.ceil(share * len(ranks) * pieces - 1e-6) or 1
            for _ in range(count):
                spread.add(share / count, tree.root, routes)
        few.add(1.0, 0, few.routes_from(0, ranks[1:], 1.0))
    elif collective.rooted:
        # The root's links must take in the whole result, so it adds nothing itself.
        adders = [rank for rank in ranks if rank != root] * pieces
        for rank in adders:
            spread.add(1 / len(adders), rank, spread.routes_from(rank, [root], 1 / len(adders)))
        few.add(1.0, root, [])
    else:
        for rank in ranks:
            few.add(1 / len(ranks), rank, [])
            for _ in range(pieces):
                spread.add(1 / len(ranks) / pieces, rank, [])
    return [draft.finish("ordered-direct", draft.direct_routes()) for draft in (spread, few)]


def chain_plan(network: Network, collective: Collective, root: int) -> Plan:
    """Return the chain from the first rank to the last. An all-reduce comes back the same way."""
    ranks = range(len(network.ranks))
    draft, last = _Draft(network, collective, root), ranks[-1]
    onward = draft.chain(ranks)
    if collective.outward:
        draft.add(1.0, last, draft.chain(ranks[::-1]))
    else:
        owners = [root] if collective.rooted else ranks
        for owner in owners:
            delivery = draft.routes_from(last, [owner] * (owner != last), 1 / len(owners))
            draft.add(1 / len(owners), last, delivery)
    return draft.finish("ordered-chain", [onward] * len(draft.trees))


class _Draft:
    """Trees that have their broadcast edges, and the share of the buffer on each arc so far."""

    def __init__(self, network: Network, collective: Collective, root: int) -> None:
        self._network, self._graph = network, Graph.of(network)
        self._collective, self._root = collective, root if collective.rooted else None
        self._loads = np.zeros(len(self._graph.capacity))
        self._table = RouteTable()
        self.trees: list[Tree] = []

    def add(self, share: float, root: int, broadcast: Sequence[Route]) -> None:
        self._load(broadcast, share)
        self.trees.append(Tree(share, root, None, self._edges(broadcast, -1)))

    def routes_from(self, source: int, targets: Sequence[int], share: float) -> list[Route]:
        graph, paths = self._graph, self._paths(self._graph, source, share)
        return [
            graph.route(source, paths.vertices(0, graph.vertices[rank]), rank) for rank in targets
        ]

    def chain(self, ranks: Sequence[int]) -> list[Route]:
        """Route each link of a chain around the earlier ones, and around earlier load."""
        routes: list[Route] = []
        for source, target in pairwise(ranks):
            routes += self.routes_from(source, [target], 1.0)
            self._load(routes[-1:], 1.0)
        return routes

    def direct_routes(self) -> list[list[Route]]:
        """Return each tree's routes from every rank to its root, in two passes that avoid load."""
        graph, ranks = self._graph, range(len(self._network.ranks))
        found: list[list[Route]] = [[] for _ in self.trees]
        for index, tree in [*enumerate(self.trees)] * 2:
            self._load(found[index], -tree.rate)
            paths = self._paths(graph.reversed, tree.root, tree.rate)
            found[index] = [
                graph.route(rank, paths.vertices(0, graph.vertices[rank])[::-1], tree.root)
                for rank in ranks
                if rank != tree.root
            ]
            self._load(found[index], tree.rate)
        return found

    def finish(self, algorithm: str, reduce: Sequence[Sequence[Route]]) -> Plan:
        trees = [
            replace(tree, reduce=self._edges(routes, 0))
            for tree, routes in zip(self.trees, reduce, strict=True)
        ]
        name, routes = self._collective.name, self._table.routes()
        shares = Plan(name, self._network, self._root, 1.0, routes, trees, algorithm=algorithm)
        rate = 1 / float((arc_loads(shares) / self._graph.capacity).max())
        return replace(shares, rate=rate, trees=shares.forest.scaled(rate))

    def _paths(self, graph: Graph, rank: int, share: float) -> CheapestPaths:
        # A high power stands in for the busiest link, and still tells shorter paths from longer.
        busy = (np.maximum(self._loads, 0.0) + share) / graph.capacity
        prices = (busy / busy.max()) ** 4 + 1e-12
        return cheapest_paths(graph, prices, True, np.array([graph.vertices[rank]]))

    def _load(self, routes: Sequence[Route], share: float) -> None:
        check_cancelled()
        arcs = [arc for route in routes for arc in arcs_of(self._graph, route)]
        np.add.at(self._loads, np.array(arcs, dtype=np.intp), share)

    def _edges(self, routes: Sequence[Route], end: int) -> Edges:
        check_cancelled()
        edges = np.full(len(self._network.ranks), -1, dtype=np.int32)
        for route in routes:
            edges[route[end]] = self._table.add(route)
        return edges
