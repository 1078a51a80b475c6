"""The best ring for a library that leaves routing to the network.

The planner's ring may relay round a slow link. Gloo and MPI cannot, so another order may be better
for them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, permutations

from allsum.lab.emulator.layout import routed_paths
from allsum.network import Network

_EXHAUSTIVE_HOSTS = 8
_MAX_STEPS = 200_000  # Pairs of neighbours looked at, in each round of a search.
_MAX_ROUNDS = 20

_Ring = tuple[int, ...]


def best_routed_ring(network: Network, start: Sequence[int]) -> _Ring:
    """Improve on `start`, an order of the ranks from rank 0. It stands unless one is faster."""
    hosts, paths = network.hosts, routed_paths(network)

    def seconds_per_byte(ring: _Ring) -> list[float]:
        """Each link's time, slowest first, so that easing one of two bottlenecks is progress."""
        pairs = zip(ring, ring[1:] + ring[:1], strict=True)
        loads = Counter(hop for pair in pairs for hop in paths[pair])
        return sorted((count / hop.bandwidth for hop, count in loads.items()), reverse=True)

    given = tuple(dict.fromkeys(hosts[rank] for rank in start))
    found = _search(given, seconds_per_byte)
    if seconds_per_byte(found)[0] >= seconds_per_byte(given)[0]:
        found = given
    return tuple(sorted(start, key=lambda rank: found.index(hosts[rank])))


def _search(ring: _Ring, cost: Callable[[_Ring], list[float]]) -> _Ring:
    if len(ring) <= _EXHAUSTIVE_HOSTS:
        return min(((ring[0], *rest) for rest in permutations(ring[1:])), key=cost)
    for _ in range(_MAX_ROUNDS):
        best = min(islice(_neighbours(ring), _MAX_STEPS // len(ring)), key=cost)
        if cost(best) >= cost(ring):
            break
        ring = best
    return ring


def _neighbours(ring: _Ring) -> Iterator[_Ring]:
    """Yield the rings with one stretch reversed or one host moved, short stretches first."""
    for length in range(2, len(ring)):
        for first in range(1, len(ring) - length + 1):
            stretch = ring[first : first + length]
            for changed in (stretch[::-1], stretch[1:] + stretch[:1], stretch[-1:] + stretch[:-1]):
                yield ring[:first] + changed + ring[first + length :]
