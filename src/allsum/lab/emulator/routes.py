"""Best routes through a network's cables, as routers and switches would choose them."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Hop:
    """One direction of link number `link`, between two nodes."""

    link: int
    source: int
    target: int
    bandwidth: float


class Router:
    """Finds routes of least cost, where a hop costs the inverse of its bandwidth, as in OSPF.

    Among equal routes it takes the hop that earlier destinations used least, so that traffic
    spreads over parallel paths. Routes to one destination form a tree, so they cannot loop.
    """

    def __init__(self, hops: Iterable[Hop]) -> None:
        self._entering: defaultdict[int, list[Hop]] = defaultdict(list)
        self._uses: Counter[Hop] = Counter()
        for hop in hops:
            self._entering[hop.target].append(hop)

    def towards(self, destination: int) -> dict[int, Hop]:
        """Return the first hop of every other node that can reach `destination`."""
        costs = {destination: 0}
        choices: dict[int, list[Hop]] = {}
        queue = [(0, destination)]
        while queue:
            cost, node = heapq.heappop(queue)
            if cost > costs[node]:
                continue
            for hop in self._entering[node]:
                # Whole numbers, so that equal routes tie exactly.
                total = cost + 1 + round(1e15 / hop.bandwidth)
                if hop.source not in costs or total < costs[hop.source]:
                    costs[hop.source] = total
                    choices[hop.source] = [hop]
                    heapq.heappush(queue, (total, hop.source))
                elif total == costs[hop.source]:
                    choices[hop.source].append(hop)
        first = {node: min(hops, key=self._uses.__getitem__) for node, hops in choices.items()}
        self._uses.update(first.values())
        return first
