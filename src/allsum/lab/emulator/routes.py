"""Best routes through a network's links, as routers and switches would choose them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from allsum.network.shortest_paths import ShortestPaths


@dataclass(frozen=True, slots=True)
class RoutedHop:
    """One direction of link number `link`, between two nodes."""

    link: int
    source: int
    target: int
    bandwidth: float

    @property
    def cost(self) -> int:
        """The inverse of the bandwidth, as in OSPF: a whole number, so equal routes tie exactly."""
        return 1 + round(1e15 / self.bandwidth)


class RouteChooser:
    """Finds routes of least cost. Routes to one destination form a tree, so they cannot loop.

    Among equal routes it takes the hop that earlier destinations used least, so that traffic
    spreads over parallel paths.
    """

    def __init__(self, hops: Iterable[RoutedHop]) -> None:
        self._entering: defaultdict[int, list[RoutedHop]] = defaultdict(list)
        self._uses: Counter[RoutedHop] = Counter()
        for hop in hops:
            self._entering[hop.target].append(hop)

    def towards(self, destination: int) -> dict[int, RoutedHop]:
        """Return the first hop of every other node that can reach `destination`."""
        choices: defaultdict[int, list[tuple[int, RoutedHop]]] = defaultdict(list)

        def backwards(node: int, costs: Mapping[int, int]) -> Iterator[tuple[int, int, None]]:
            for hop in self._entering[node]:
                choices[hop.source].append((total := costs[node] + hop.cost, hop))
                yield hop.source, total, None

        first = {
            node: min((hop for t, hop in choices[node] if t == cost), key=self._uses.__getitem__)
            for node, cost in ShortestPaths(destination, 0, backwards).costs.items()
            if node != destination
        }
        self._uses.update(first.values())
        return first
