"""What the planner knows about the network that a benchmark runs on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from allsum.network import Network


@dataclass(frozen=True, slots=True)
class Course:
    """`ring` is the best ring order, from rank 0. `bounds` has each collective's tree bound."""

    ranks: int
    ring: tuple[int, ...]
    has_links: bool = False
    bounds: dict[str, float] = field(default_factory=dict)


def survey(network: Network | None, ranks: int, collectives: Sequence[str]) -> Course:
    """Return the course for `ranks` ranks on `network`; None stands for one unknown or absent."""
    if network is None or len(set(network.hosts[: len(network.ranks)])) == 1:
        return Course(ranks, tuple(range(ranks)))
    from allsum import planning

    sharing = ranks // len(network.ranks)
    ring = [name * sharing + i for name in planning.best_ring(network) for i in range(sharing)]
    start = ring.index(0)
    bounds = {}
    for collective in set(collectives) - {"barrier", "send"}:
        bound = planning.plan(network, collective).tree_bound
        if math.isfinite(bound):
            # In an all-to-all every rank brings a buffer of its own to its machine's links.
            bounds[collective] = bound / sharing if collective == "all-to-all" else bound
    return Course(ranks, tuple(ring[start:] + ring[:start]), True, bounds)
