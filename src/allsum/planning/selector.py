"""The choice by size: of all plans for a collective, the one that the simulator finds fastest."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from allsum.cancellation import check_cancelled
from allsum.network import Network
from allsum.network.graph import Graph
from allsum.planning import classical, ordered
from allsum.planning.limits import can_pack
from allsum.planning.packing.tree_packing import packings
from allsum.planning.progress import ProgressMonitor
from allsum.plans import Plan
from allsum.plans.collectives import find_collective
from allsum.plans.simulator import Simulator

# The ring wins a near tie: its flows never converge on a port, which costs TCP a little.
_RING_MARGIN = 1.01


class Choice(NamedTuple):
    """A plan, and its predicted time."""

    plan: Plan
    seconds: float


class Selector:
    """Builds each plan once, when first needed. An answer never depends on earlier questions."""

    def __init__(
        self,
        network: Network,
        collective: str,
        root: int = 0,
        monitor: ProgressMonitor | None = None,
    ) -> None:
        self._network, self._collective = network, find_collective(collective)
        self._root, self._monitor = root, monitor
        self._set_root = root if self._collective.rooted else None
        self._built: dict[tuple[str, object], Simulator] = {}

    def best(self, size_bytes: int) -> Choice:
        """Choose among the packings and the classical algorithms."""
        packable = self._collective.personal or can_pack(self._graph, self._collective)
        packing = self.best_packing(size_bytes) if packable else None
        best = _fastest(self._classical(classical.BUILDERS, size_bytes), size_bytes, packing)
        for ring in self._classical(["ring"], size_bytes):
            near = best.seconds * _RING_MARGIN
            if (
                size_bytes / ring.plan.rate <= near
                and (seconds := ring.seconds(size_bytes)) <= near
            ):
                return Choice(ring.plan, seconds)
        return best

    def best_packing(self, size_bytes: int) -> Choice:
        """Choose among the packings, from the one of the best rate to the shallowest."""
        return _fastest(self._packings, size_bytes)

    def forced(self, algorithm: str, size_bytes: int) -> Choice:
        """Return that algorithm's plan, or a packing if it has no form for the collective."""
        found = [] if algorithm == "trees" else list(self._classical([algorithm], size_bytes))
        return _fastest(found or self._packings, size_bytes)

    def best_in_order(self, size_bytes: int, *, chain: bool) -> Choice:
        """Choose among the plans that add in the order of the ranks.

        Without `chain`, only among those in which one rank makes all additions for an element.
        """
        return _fastest([*self._direct, *([self._chain] if chain else [])], size_bytes)

    @cached_property
    def _packings(self) -> list[Simulator]:
        network, collective = self._network, self._collective
        plans = packings(network, collective.name, self._root, self._monitor)
        grids = classical.two_way_packings(network, self._graph, collective, self._set_root)
        certified = [replace(plan, certificate=plans[0].certificate) for plan in grids]
        return [Simulator(plan) for plan in (*plans, *certified)]

    @cached_property
    def _direct(self) -> list[Simulator]:
        plans = ordered.direct_plans(self._network, self._collective, self._root)
        return [Simulator(plan) for plan in plans]

    @cached_property
    def _chain(self) -> Simulator:
        return Simulator(ordered.chain_plan(self._network, self._collective, self._root))

    @cached_property
    def _graph(self) -> Graph:
        return Graph.of(self._network)

    def _classical(self, names: Iterable[str], size_bytes: int) -> Iterator[Simulator]:
        network, graph, collective = self._network, self._graph, self._collective
        for name in names:
            if classical.supports(name, collective):
                key = name, classical.grid_for(name, network, graph, size_bytes)
                if key not in self._built:
                    plan = classical.BUILDERS[name](
                        network, graph, collective, self._set_root, size_bytes
                    )
                    self._built[key] = Simulator(plan)
                yield self._built[key]


def _fastest(
    candidates: Iterable[Simulator], size_bytes: int, best: Choice | None = None
) -> Choice:
    for candidate in candidates:
        check_cancelled()
        least = best.seconds if best else math.inf
        if size_bytes / candidate.plan.rate < least:
            seconds = candidate.seconds(size_bytes)
            best = Choice(candidate.plan, seconds) if seconds < least else best
    assert best is not None
    return best
