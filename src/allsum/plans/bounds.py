"""Ceilings on the rate of a collective, each worked out from a certificate with no solver."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from allsum.network.graph import Floats, Graph
from allsum.plans.cheapest import cheapest_paths, cheapest_trees
from allsum.plans.collectives import Collective


@dataclass(frozen=True)
class Certificate:
    """The evidence for a plan's bounds. Any prices and any cut give true bounds, if loose ones.

    `prices` is keyed like `Network.arcs`; `cut` holds the nodes on the sending side.
    """

    prices: Mapping[tuple[int, int], float] = field(default_factory=dict)
    cut: tuple[int, ...] = ()


def price_bound(graph: Graph, collective: Collective, root: int | None, prices: Floats) -> float:
    """Return the worth of all arcs over the least that one unit of rate can cost.

    No packing of trees is faster. `prices` has one non-negative entry for each arc.
    """
    if graph.host_count == 1 or not prices.any():
        return math.inf
    prices = prices / prices.max()
    # A tree gains nothing from passing through a host, which could as well add or copy.
    cost = cheapest_paths(graph, prices, hosts_relay=collective.personal).between_hosts
    if collective.personal:
        unit_cost = float((collective.demands(graph, root) * cost).sum())
    else:
        by_root = np.zeros(graph.host_count)
        if collective.outward:
            by_root += cheapest_trees(cost)
        if collective.inward:
            by_root += cheapest_trees(cost.T)
        shares = collective.root_shares(graph, root)
        unit_cost = float(by_root.min() if shares is None else shares @ by_root)
    # Costs this small have lost their digits to underflow, and prove nothing.
    return float((prices * graph.capacity).sum()) / unit_cost if unit_cost > 1e-200 else math.inf


def cut_bound(
    graph: Graph, collective: Collective, root: int | None, cut: Collection[int]
) -> float:
    """Return the bandwidth out of the vertices in `cut` over the share that must leave them.

    No scheme at all is faster.
    """
    inside = np.zeros(graph.size)
    inside[list(cut)] = 1.0
    share = collective.crossing(graph, root, inside[: graph.host_count])
    leaving = inside[graph.tails] > inside[graph.heads]
    return float(graph.capacity[leaving].sum()) / share if share > 0 else math.inf
