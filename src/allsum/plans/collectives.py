"""The collectives, and what each asks of a network."""

import re
from dataclasses import dataclass

import numpy as np

from allsum.errors import InputError
from allsum.network.documents import show, suggest
from allsum.network.graph import Floats, Graph


@dataclass(frozen=True, slots=True)
class Collective:
    """`inward` data flows towards a tree's root and `outward` data away from it.

    In a `personal` (personalized) collective each part has one sender and one receiver, so its
    plan has paths and no trees.
    """

    name: str
    inward: bool = False
    outward: bool = False
    rooted: bool = False
    personal: bool = False

    def root_shares(self, graph: Graph, root: int | None) -> Floats | None:
        """Return the share of the buffer that each host must root, or None if that is free."""
        if self.inward and self.outward:
            return None
        if root is None:
            return graph.weights / float(graph.weights.sum())
        shares = np.zeros(graph.host_count)
        shares[graph.vertices[root]] = 1.0
        return shares

    def demands(self, graph: Graph, root: int | None) -> Floats:
        """For a personal collective, return the share of a buffer that host i sends to host j."""
        senders = graph.weights
        if root is not None:
            senders = (np.arange(graph.host_count) == graph.vertices[root]).astype(np.float64)
        demands: Floats = np.outer(senders, graph.weights / graph.weights.sum())
        np.fill_diagonal(demands, 0.0)
        return demands.T if self.inward else demands

    def crossing(self, graph: Graph, root: int | None, inside: Floats) -> float:
        """Return the share of a buffer that must leave the hosts where `inside` is 1."""
        outside = 1.0 - inside
        if not (inside.any() and outside.any()):
            return 0.0
        if self.personal:
            return float((self.demands(graph, root) * np.outer(inside, outside)).sum())
        shares = self.root_shares(graph, root)
        return 1.0 if shares is None else float(shares @ (inside if self.outward else outside))


COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("all-reduce", inward=True, outward=True),
        Collective("all-gather", outward=True),
        Collective("reduce-scatter", inward=True),
        Collective("broadcast", outward=True, rooted=True),
        Collective("reduce", inward=True, rooted=True),
        Collective("gather", inward=True, rooted=True, personal=True),
        Collective("scatter", outward=True, rooted=True, personal=True),
        Collective("all-to-all", outward=True, personal=True),
    )
}


def find_collective(name: object) -> Collective:
    """Return the collective called `name`; "all_reduce" and "AllReduce" mean "all-reduce"."""
    letters = re.sub(r"[-_\s]", "", str(name).lower())
    for collective in COLLECTIVES.values():
        if collective.name.replace("-", "") == letters:
            return collective
    hint = suggest(str(name), COLLECTIVES) or f"; choose from {', '.join(COLLECTIVES)}"
    raise InputError(f"unknown collective {show(name)}{hint}")
