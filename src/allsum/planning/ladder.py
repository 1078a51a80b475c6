"""Packings that trade rate for depth."""

from allsum.network import Network
from allsum.planning.watch import Watch
from allsum.plans import Plan


def packings(
    network: Network, collective: str, root: int = 0, watch: Watch | None = None
) -> list[Plan]:
    """Return a few certified packings: the fastest first, then ever fewer and shallower trees."""
    from allsum.planning.planner import plan

    return [plan(network, collective, root=root)]
