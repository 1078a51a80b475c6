"""Each collective as a packing problem.

A *column* is one tree or path, and belongs to a *group*: the trees of one root and direction, or
the paths of one pair. A *mix* turns rate in its groups into rate of the collective, taking a fixed
share from each. All-gather has one mix of all roots; all-reduce has one for each root, which takes
equally from its reduce and its broadcast trees. The problem is to make the mixes add up to as much
as the *rows*, which are the arcs, can carry.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from allsum.network.graph import Floats, Graph, Ints
from allsum.planning.growth import Bias, Forest, grow
from allsum.plans.cheapest import cheapest_paths, entry_fees
from allsum.plans.collectives import Collective

TIE_BREAK = 1e-10


@dataclass(frozen=True, eq=False)
class Proposals:
    """Candidate columns. `arcs[i, e]` lists the arcs of candidate i's edge e, padded with -1."""

    groups: Ints
    arcs: Ints
    depths: Ints
    penalties: Floats  # How much each is disliked among packings of equal rate.


class Problem(ABC):
    """What the search needs to know about a collective on a graph."""

    mix_of_group: Ints
    share_of_group: Floats
    least_depth: int | None = None  # None if `propose` takes no limit on depth.

    def __init__(self, graph: Graph, collective: Collective, root: int | None) -> None:
        self.graph, self.collective, self.root = graph, collective, root
        self.row_of_arc = np.arange(len(graph.capacity))
        self.capacity = graph.capacity
        # What one call of `propose` and its bounds cost, in the units of `Master.work`.
        self.round_work = graph.host_count * (
            3e5 + 3e3 * graph.host_count + 100 * np.count_nonzero(graph.tails >= graph.host_count)
        )

    @abstractmethod
    def propose(
        self, prices: Floats, limit: int | None, random: "np.random.Generator"
    ) -> list[Proposals]:
        """Offer columns no deeper than `limit` for every group, given a price for each arc.

        With no limit, the cheapest column of each group is among them.
        """


class PathProblem(Problem):
    """Gather, scatter and all-to-all: a maximum concurrent flow."""

    def __init__(self, graph: Graph, collective: Collective, root: int | None) -> None:
        super().__init__(graph, collective, root)
        demands = collective.demands(graph, root)
        self.sources, self.targets = np.nonzero(demands)
        self.share_of_group = demands[self.sources, self.targets]
        self.mix_of_group = np.zeros_like(self.sources)

    def propose(
        self, prices: Floats, limit: int | None, random: "np.random.Generator"
    ) -> list[Proposals]:
        paths = cheapest_paths(self.graph, prices, hosts_relay=True)
        arcs = paths.arcs(self.sources, self.targets)
        hops = (arcs >= 0).sum(axis=1)
        return [Proposals(np.arange(len(arcs)), arcs[:, None, :], hops, hops + hops**2 / 16)]

    def balance(self, capacity: Floats, random: "np.random.Generator") -> list[Proposals]:
        """Spread the load by multiplicative weights, and return the paths of the last rounds."""
        batches: list[Proposals] = []
        loads = capacity
        for turn in range(24):
            use = loads / capacity
            prices = np.exp(4 * use / use.max()) / capacity * random.uniform(1, 1.02, len(use))
            batches = batches[-5:] + self.propose(prices, None, random)
            arcs = batches[-1].arcs[:, 0]
            demands = np.broadcast_to(self.share_of_group[:, None], arcs.shape)
            latest = np.bincount(arcs[arcs >= 0], demands[arcs >= 0], len(loads))
            loads = (loads * turn + latest) / (turn + 1)
        return batches


class TreeProblem(Problem):
    """All-reduce, all-gather, reduce-scatter, broadcast and reduce.

    Group `d * len(roots) + i` holds the trees away from `roots[i]` in `directions[d]`. All-reduce
    on a duplex graph loses nothing by using one tree both ways. It is then `folded`: an arc and
    its reverse share a row, and there is a single group, because any vertex can be the root.
    """

    def __init__(self, graph: Graph, collective: Collective, root: int | None) -> None:
        super().__init__(graph, collective, root)
        shares = collective.root_shares(graph, root)
        self.folded = shares is None and graph.opposite is not None
        self.directions = [graph] if collective.outward else []
        if collective.inward and not self.folded:
            self.directions.append(graph.reversed)
        self.roots = np.arange(graph.host_count) if shares is None else np.flatnonzero(shares)
        self._hops = [_hop_counts(direction) for direction in self.directions]
        self._reach = np.max([hops[self.roots].max(axis=1) for hops in self._hops], axis=0)
        self.least_depth = int(self._reach.min() if shares is None else self._reach.max())
        if shares is not None:
            self.mix_of_group, self.share_of_group = np.zeros_like(self.roots), shares[self.roots]
        elif graph.opposite is not None:
            self.mix_of_group, self.share_of_group = np.zeros(1, dtype=np.intp), np.ones(1)
            firsts = np.minimum(self.row_of_arc, graph.opposite)
            arcs, self.row_of_arc = np.unique(firsts, return_inverse=True)
            self.capacity = graph.capacity[arcs]
        else:
            self.mix_of_group = np.tile(self.roots, 2)
            self.share_of_group = np.ones(len(self.mix_of_group))

    def propose(
        self, prices: Floats, limit: int | None, random: "np.random.Generator"
    ) -> list[Proposals]:
        usable = np.flatnonzero(self._reach <= (limit or np.inf))
        copies = max(1 if self.folded and len(usable) > 1 else 2, -(-48 // len(usable)))
        picks = np.tile(usable, copies)
        exact = len(picks) // 8 if self.folded else len(usable)
        batches = []
        for index, direction in enumerate(self.directions):
            paths = cheapest_paths(direction, prices, hosts_relay=False)
            forest = _grow(paths.between_hosts, self.roots[picks], exact, limit, random)
            arcs = paths.arcs(forest.parents, np.arange(direction.host_count))
            groups = index * len(self.roots) + picks
            depths = forest.depths.max(axis=1)
            if self.folded:
                groups, depths = np.zeros_like(picks), (forest.heights()[1] + 1) // 2
            load = (arcs >= 0).sum(axis=(1, 2)) / direction.host_count
            penalties = depths + forest.depths.mean(axis=1) + load
            batches.append(Proposals(groups, arcs, depths, penalties))
        return batches


def _hop_counts(graph: Graph) -> Floats:
    """Return the fewest tree edges from each host to each other."""
    joined = cheapest_paths(graph, np.ones(len(graph.capacity)), hosts_relay=False).between_hosts
    hops = np.where(np.isfinite(joined), np.minimum(joined, 1.0), np.inf)
    for middle in range(graph.host_count):
        np.minimum(hops, hops[:, middle, None] + hops[middle], out=hops)
    return hops


def _grow(
    cost: Floats, roots: Ints, exact: int, limit: int | None, random: "np.random.Generator"
) -> Forest:
    """Grow a tree from each root. The first `exact` have only enough bias to break ties."""
    fees = entry_fees(cost)
    typical = cost[np.isfinite(cost)].mean()
    strength = typical * 10 ** random.uniform(-3, 0, len(roots))
    strength[:exact] = typical * TIE_BREAK
    bias = Bias(strength * 10 ** random.uniform(-1.5, 0.5, len(roots)), strength)
    if limit is None:
        return grow(cost, fees, roots, bias, None, random)
    # A vertex may sink only as far as leaves room for its subtree in some breadth-first tree.
    level_first = Bias(np.full(len(roots), 4 * (cost[np.isfinite(cost)].max() + typical)), strength)
    heights, _ = grow(cost, np.zeros_like(fees), roots, level_first, None, random).heights()
    return grow(cost, fees, roots, bias, limit - heights, random)
