"""Packs spanning trees for several groups of hosts at once, at the best rate that all can reach."""

from collections.abc import Sequence

import numpy as np

from allsum.network.graph import Floats, Graph, Ints
from allsum.planning.packing.master_lp import MasterLp
from allsum.planning.packing.problems import Batch, Problem
from allsum.planning.packing.solution import Packing
from allsum.plans.cheapest import CheapestPaths, cheapest_paths

_ROUNDS = (4, 300)
_MOST_WORK = 1 << 24  # In arcs that shortest-path searches visit.
_DETOUR_COST = 1e-3  # The part of the rate that is worth giving up to halve all routes.
_WIDEST = 1e6  # Times the slowest link. The solver cannot tell more from no limit.


def pack_group_trees(graph: Graph, groups: Sequence[list[int]]) -> Packing:
    """Return each group's trees. Rates are in multiples of the slowest link's."""
    problem = _GroupProblem(graph, groups)
    capacity = np.minimum(graph.capacity / graph.capacity.min(), _WIDEST)
    master = MasterLp(problem, capacity, lambda _: False, penalised=True)
    master.add(problem.cheapest(1 / capacity).columns())
    for _ in range(int(np.clip(_MOST_WORK // (graph.host_count * len(capacity)), *_ROUNDS))):
        packing = master.solve(1e15)
        if not master.offer(problem.cheapest(master.prices)):
            break
    assert packing is not None, "a rate of zero is feasible"
    return packing


class _GroupProblem(Problem):
    """A column holds a tree's arcs in both directions, and pays a little for each."""

    def __init__(self, graph: Graph, groups: Sequence[list[int]]) -> None:
        super().__init__(graph)
        self.mix_of_group = np.zeros(len(groups), dtype=np.intp)
        self.share_of_group = np.ones(len(groups))
        self._groups, self._arc_cost = groups, 0.0

    def cheapest(self, prices: Floats) -> Batch:
        """Return each group's minimum spanning tree of the cheapest paths between its hosts."""
        opposite = self.graph.opposite
        if opposite is not None:  # Come back the same way, so both directions are shared alike.
            prices = (prices + prices[opposite]) / 2
        paths = cheapest_paths(self.graph, prices + self._arc_cost, hosts_relay=True)
        trees = [self._tree(paths, np.array(hosts)) for hosts in self._groups]
        sizes = np.array([len(tree) for tree in trees])
        self._arc_cost = self._arc_cost or _DETOUR_COST / sizes.sum()
        starts, arcs = np.append(0, sizes.cumsum()), np.concatenate(trees, dtype=np.int32)
        return Batch(np.arange(len(trees)), sizes * 0, sizes * self._arc_cost, starts, arcs)

    def _tree(self, paths: CheapestPaths, hosts: Ints) -> Ints:
        from scipy.sparse.csgraph import minimum_spanning_tree

        one_way, opposite = paths.cost[np.ix_(hosts, hosts)], self.graph.opposite
        # SciPy takes a tiny entry for no edge. Raising all alike leaves the best tree as it is.
        near, far = hosts[np.array(minimum_spanning_tree(one_way + one_way.T + 1).nonzero())]
        there, back = (arcs[arcs >= 0] for arcs in (paths.arcs(near, far), paths.arcs(far, near)))
        return np.append(there, back if opposite is None else opposite[there])
