"""Sorts proved paths into segments: sets of ports that all reach each other.

Here a port is a number. A segment of two is a cable, for all we can tell; more are on switches.
"""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise, product

from allsum.network.components import DisjointSets, components

# Ports this many times further apart than others, and than a LAN's round trip, are at other sites.
_SITE_GAP = 4.0
_LAN_TRIP_S = 0.5e-3


@dataclass(eq=False, slots=True)
class Node:
    """A port, or a switch with what hangs from it. The figures are of the link to its parent."""

    port: int | None = None
    children: list["Node"] = field(default_factory=list)
    up: float = 0.0
    down: float = 0.0
    latency: float = 0.0
    streams: int = 1

    @property
    def ports(self) -> list[int]:
        return [node.port for node in self.walk() if node.port is not None]

    def walk(self) -> Iterator["Node"]:
        """Yield this node, and then all below it."""
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True, slots=True)
class Reach:
    """Each port's machine, and the round trip of each pair that has a path, lower port first."""

    machine_of: Sequence[int]
    trips: Mapping[tuple[int, int], float]

    def trip(self, a: int, b: int) -> float | None:
        return self.trips.get((min(a, b), max(a, b)))

    def typical_trip(self, these: Iterable[int], those: Iterable[int]) -> float:
        trips = [self.trip(a, b) for a, b in product(these, those)]
        return statistics.median([trip for trip in trips if trip is not None] or [0.0])


def find_segments(reach: Reach) -> list[list[int]]:
    """Cover every path. A port that reaches two which cannot reach each other is in several."""
    segments = []
    for group in components(range(len(reach.machine_of)), reach.trips):
        uncovered = {pair for pair in combinations(group, 2) if pair in reach.trips}
        while uncovered:
            segment = list(min(uncovered))
            for port in group:
                if port not in segment and all(_fits(reach, port, other) for other in segment):
                    segment.append(port)
            segments.append(sorted(segment))
            uncovered -= set(combinations(segments[-1], 2))
    return segments


def _fits(reach: Reach, a: int, b: int) -> bool:
    return reach.machine_of[a] == reach.machine_of[b] or reach.trip(a, b) is not None


def find_sites(reach: Reach, ports: Sequence[int]) -> list[list[int]]:
    """Split a segment where round trips jump."""
    pairs = sorted(
        (reach.trips[pair], pair) for pair in combinations(ports, 2) if pair in reach.trips
    )
    # The trips of a minimum spanning tree: one slow handshake among quick ones changes nothing.
    sites = DisjointSets(ports)
    joins = [trip for trip, pair in pairs if sites.join(*pair)]
    gaps = [near for near, far in pairwise(joins) if far >= _SITE_GAP * max(near, _LAN_TRIP_S)]
    if not gaps:
        return [list(ports)]
    return components(ports, [pair for trip, pair in pairs if trip <= gaps[-1]])
