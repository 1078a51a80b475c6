"""The largest networks that the planner takes on."""

from allsum.errors import InputError
from allsum.network.graph import Graph
from allsum.plans.collectives import Collective

MAX_HOSTS = 4096
MAX_VERTICES = 8192
MAX_RANKS = 8192
MAX_RANKS_ON_HOST = 1024

_MACHINES = "machines (a rank outside any machine is one)"
# The most hosts and ranks, where each rank needs trees or paths of its own.
_NARROWER = {
    "all-gather": (1024, 4096),
    "reduce-scatter": (1024, 4096),
    "gather": (1024, 4096),
    "scatter": (1024, 4096),
    "all-to-all": (256, 1024),
}


def check_plannable(graph: Graph) -> None:
    """Refuse a network past the limits, before any time or memory is spent on it."""
    _check(graph.host_count, MAX_HOSTS, _MACHINES)
    _check(graph.size, MAX_VERTICES, "machines and switches")
    _check(int(graph.weights.sum()), MAX_RANKS, "ranks")
    _check(int(graph.weights.max()), MAX_RANKS_ON_HOST, "ranks on one machine")


def check_packable(graph: Graph, collective: Collective) -> None:
    """Refuse a network that is too large for a packing of this collective."""
    check_plannable(graph)
    hosts, ranks = _NARROWER.get(collective.name, (MAX_HOSTS, MAX_RANKS))
    purpose = f" for a packing of {collective.name}"
    _check(graph.host_count, hosts, _MACHINES, purpose)
    _check(int(graph.weights.sum()), ranks, "ranks", purpose)


def can_pack(graph: Graph, collective: Collective) -> bool:
    """Say whether `check_packable` would let the network through."""
    try:
        check_packable(graph, collective)
    except InputError:
        return False
    return True


def _check(count: int, limit: int, what: str, purpose: str = "") -> None:
    if count > limit:
        raise InputError(
            f"the network is too large to plan: it has {count:,} {what}, "
            f"and the limit{purpose} is {limit:,}"
        )
