"""The largest network that the planner takes on."""

from allsum.errors import InputError
from allsum.network.graph import Graph

MAX_HOSTS = 256
MAX_VERTICES = 1024
MAX_RANKS = 1024


def check_plannable(graph: Graph) -> None:
    """Refuse a network past the limits, before any time or memory is spent on it."""
    for count, limit, what in (
        (graph.host_count, MAX_HOSTS, "machines (a rank outside any machine is one)"),
        (graph.size, MAX_VERTICES, "machines and switches"),
        (int(graph.weights.sum()), MAX_RANKS, "ranks"),
    ):
        if count > limit:
            raise InputError(
                f"the network is too large to plan: it has {count:,} {what}, "
                f"and the limit is {limit:,}"
            )
