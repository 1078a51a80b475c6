"""The classical ring, in the best order and on the best routes that a short search finds."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from allsum.cancellation import check_cancelled
from allsum.network import NetworkSource, load_network
from allsum.network.graph import Graph, Route
from allsum.planning.classical.routing import Routing, routings
from allsum.planning.classical.torus import find_torus, tour
from allsum.planning.classical.tours import depth_first_order, tree_tour, widest_width
from allsum.planning.task import check_plannable
from allsum.plans.cheapest import cheapest_paths

_SEARCHED_HOSTS = 256
_SEARCHED_VERTICES = 1024
_BACKTRACKING_STEPS = 20_000
_REORDERING_WORK = 150_000
_MOST_CYCLES = 6


@dataclass(frozen=True, slots=True)
class HostRing:
    """The hosts in order, and the arcs from each to the next."""

    order: tuple[int, ...]
    hops: tuple[tuple[int, ...], ...]
    bandwidth: float  # What every hop can carry while all the others do.

    @property
    def score(self) -> tuple[float, int]:
        """Lower is better: first the bandwidth, then the number of links crossed."""
        return -self.bandwidth, sum(map(len, self.hops))


def best_ring(network: NetworkSource) -> tuple[int, ...]:
    """Return the ranks in the order of the fastest ring found, from rank 0.

    A machine's ranks are neighbours. Finding the best order is NP-hard, so this is a search.
    """
    graph = Graph.of(load_network(network))
    check_plannable(graph)
    return tuple(rank for host in find_ring(graph).order for rank in graph.members[host])


@lru_cache(maxsize=1)
def find_ring(graph: Graph) -> HostRing:
    """Search for the ring of the highest bandwidth, and of those for the shortest."""
    if graph.host_count == 1:
        return HostRing((0,), ((),), math.inf)
    # Some hop must cross every cut, so no ring is wider. Nor can one be shorter than this.
    width = widest_width(graph)
    cabled = ((graph.tails < graph.host_count) & (graph.heads < graph.host_count)).any()
    ideal = -width, graph.host_count * (1 if cabled else 2)
    best = _route(graph, range(graph.host_count))
    for ring in _candidates(graph, width) if best.score > ideal else ():
        best = min(best, ring, key=lambda ring: ring.score)
        if best.score <= ideal:
            break
    tries = _REORDERING_WORK // (graph.host_count * len(graph.capacity))
    while tries > 0 and best.score > ideal:
        for order in itertools.islice(_nearby_orders(best.order), tries):
            tries -= 1
            if (ring := _route(graph, order)).score < best.score:
                best = ring
                break
        else:
            break
    return best


def spread_cycles(graph: Graph) -> list[list[int]]:
    """Return a few cycles of cabled hosts, each over the links that the earlier ones load least."""
    users, cycles = np.ones(len(graph.capacity)), list[list[int]]()
    while len(cycles) < _MOST_CYCLES:
        found = list(_widest_cycles(replace(graph, capacity=graph.capacity / users)))
        if not found or found[-1] in cycles:
            break
        cycles.append(found[-1])
        users[[graph.arc_between[pair] for pair in itertools.pairwise([*cycles[-1], 0])]] += 1
    return cycles


def _candidates(graph: Graph, width: float) -> Iterator[HostRing]:
    hosts = graph.host_count
    grid = find_torus(hosts, (arc for arc in graph.arc_between if max(arc) < hosts))
    if grid is not None:
        order = tour(grid, grid.ndim).tolist()
        yield _route(graph, order[order.index(0) :] + order[: order.index(0)])
    yield _route(graph, depth_first_order(graph, 0.0))
    yield _route(graph, depth_first_order(graph, width))
    if graph.opposite is not None:
        yield _ring(graph, *tree_tour(graph, width))
    if hosts <= _SEARCHED_HOSTS and graph.size <= _SEARCHED_VERTICES:
        yield from (_route(graph, order) for order in _widest_cycles(graph))
        # Squared slowness keeps paths off slow links without sending them far out of their way.
        prices = (graph.capacity.max() / graph.capacity) ** 2
        distance = cheapest_paths(graph, prices, hosts_relay=True).between_hosts
        yield _route(graph, _nearest_neighbours(distance.tolist()))


def _route(graph: Graph, order: Sequence[int]) -> HostRing:
    hosts = np.array(order)
    found = routings(graph, hosts, np.roll(hosts, -1), np.ones(len(hosts)))
    return min((_ring(graph, order, each.paths) for each in found), key=lambda ring: ring.score)


def _ring(graph: Graph, order: Sequence[int], paths: Sequence[Sequence[int]]) -> HostRing:
    capacity, users = graph.capacity, Routing.of(graph, paths, np.ones(len(paths))).loads
    bandwidth = float((capacity[users > 0] / users[users > 0]).min())
    hops = list(map(tuple, paths))
    # Other libraries send straight to the next rank, so drop each detour that gains nothing.
    for index, pair in enumerate(itertools.pairwise([*order, order[0]])):
        direct = graph.arc_between.get(pair)
        if direct is not None and capacity[direct] / (users[direct] + 1) >= bandwidth:
            users[list(hops[index])] -= 1
            hops[index] = (direct,)
            users[direct] += 1
    return HostRing(tuple(order), tuple(hops), bandwidth)


def _nearby_orders(order: Sequence[int]) -> Iterator[list[int]]:
    """Yield the orders with one stretch reversed, or swapped with the stretch after it."""
    hosts = list(order)
    for start, end in itertools.combinations(range(1, len(hosts) + 1), 2):
        if end - start > 1:
            yield hosts[:start] + hosts[start:end][::-1] + hosts[end:]
    for start, middle, end in itertools.combinations(range(1, len(hosts) + 1), 3):
        yield hosts[:start] + hosts[middle:end] + hosts[start:middle] + hosts[end:]


def _nearest_neighbours(distance: list[list[float]]) -> list[int]:
    order, left = [0], list(range(1, len(distance)))
    while left:
        order.append(min(left, key=distance[order[-1]].__getitem__))
        left.remove(order[-1])
    return order


def _widest_cycles(graph: Graph) -> Iterator[list[int]]:
    """Bisect for the widest cycle in which no host relays, yielding each one found."""
    widths = sorted(set(graph.capacity.tolist()))
    low, high = 0, len(widths)
    while low < high:
        check_cancelled()
        middle = (low + high) // 2
        prices = np.where(graph.capacity >= widths[middle], 1.0, np.inf)
        distance = cheapest_paths(graph, prices, hosts_relay=False).between_hosts
        onward = [
            [int(h) for h in row.argsort(kind="stable") if 0 < row[h] < np.inf] for row in distance
        ]
        if cycle := _hamiltonian_cycle(onward, distance.tolist()):
            yield cycle
            low = middle + 1
        else:
            high = middle


def _hamiltonian_cycle(onward: list[list[int]], distance: list[list[float]]) -> list[int] | None:
    """Backtrack, trying near hosts first and of those the ones with the fewest successors."""
    masks = [sum(1 << host for host in hosts) for hosts in onward]
    closers = sum(1 << host for host, mask in enumerate(masks) if mask & 1)
    stack: list[tuple[Route, int]] = [((0,), (1 << len(onward)) - 2)]
    for _ in range(_BACKTRACKING_STEPS):
        if not stack:
            break
        path, left = stack.pop()
        if not left and masks[path[-1]] & 1:
            return list(path)
        if left & closers:
            choices = [
                (distance[path[-1]][host], (masks[host] & left).bit_count(), host)
                for host in onward[path[-1]]
                if left >> host & 1
            ]
            stack += [((*path, host), left ^ 1 << host) for *_, host in sorted(choices)[::-1]]
    return None
