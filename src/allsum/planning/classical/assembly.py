"""From logical trees to a plan: routes for the edges, a copy on each rail, and the rate."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from allsum.cancellation import check_cancelled
from allsum.network.graph import Floats, Ints
from allsum.planning.classical.layout import ServerLayout
from allsum.planning.classical.logical_trees import CHILD, FIRST, PARENT, STEP, STOP, LogicalTrees
from allsum.planning.classical.routing import Routing, routings
from allsum.planning.task import Task
from allsum.plans import Plan
from allsum.plans.collectives import Collective
from allsum.plans.forest import Edges, Forest, Runs
from allsum.plans.routes import RouteTable

# More messages or longer routes must buy this much rate.
_WORTHWHILE = 1.05
_MAX_CHANNEL_RUNS = 2**22  # Bounds the memory of copies that are routed together.
_Option = TypeVar("_Option")


@dataclass(frozen=True, slots=True)
class Variant:
    """Which copy of an algorithm to build."""

    rail: int | None  # None for the only copy, which may use any port.
    backwards: bool = False
    cycle: list[int] | None = None  # The order of the places in each server, if not their own.


@dataclass(frozen=True, eq=False)
class _Copy:
    """Sets of trees that share the buffer equally, as the hops between ranks that they need."""

    parts: Sequence[LogicalTrees]
    collective: Collective
    rank_count: int

    def tables(self) -> Iterator[tuple[int, bool, Edges, Ints]]:
        """Yield each table of runs: its set's place, whether it reduces, and its runs' hops."""
        for place, part in enumerate(self.parts):
            for wanted, inward, table, sender, receiver in (
                (self.collective.inward, True, part.reduce, CHILD, PARENT),
                (self.collective.outward, False, part.broadcast, PARENT, CHILD),
            ):
                if wanted:
                    yield place, inward, table, table[sender] * self.rank_count + table[receiver]

    @cached_property
    def hops(self) -> tuple[Ints, Floats]:
        """Each pair of ranks, as one number, and the share of the buffer that it carries."""
        keys, loads = [], []
        for place, _, table, hops in self.tables():
            trees = len(self.parts) * len(self.parts[place].roots)
            keys.append(hops)
            loads.append((table[STOP] - table[FIRST]) / trees)
        pairs, which = np.unique(np.concatenate(keys), return_inverse=True)
        totals = np.bincount(which, np.concatenate(loads)).astype(np.float64)
        heaviest_first = np.argsort(-totals.round(12), kind="stable")
        return pairs[heaviest_first], totals[heaviest_first]


class _Routed(NamedTuple):
    """A copy with its routes. Copies share the buffer in proportion to their weights."""

    copy: _Copy
    routing: Routing
    weight: float


def assemble(
    layout: ServerLayout,
    task: Task,
    trees_for: Callable[[Variant], list[LogicalTrees]],
    both_ways: bool,
) -> Plan:
    """Return the plan of `trees_for`'s trees, with as many copies as raise its rate."""

    def copy_of(*variants: Variant) -> _Copy:
        check_cancelled()
        built = (part for variant in variants for part in trees_for(variant))
        parts = [s if task.root is None else s.rooted_at(task.root) for s in built]
        return _Copy(parts, task.collective, len(layout.network.ranks))

    def best_copy(rail: int | None, capacity: Floats | None) -> _Routed | None:
        copy = copy_of(Variant(rail, False))
        best = _route(layout, copy, capacity)
        if best and both_ways and _has_room_backwards(layout, best.routing.loads):
            both = _route(layout, copy_of(Variant(rail, False), Variant(rail, True)), capacity)
            if both and both.routing.busiest * _WORTHWHILE < best.routing.busiest:
                return both
        return best

    single = best_copy(None, None)
    assert single is not None, "every rank can reach every other"
    options = [[single]]
    for rails in layout.rails:
        if _leaves_ports_idle(layout, single.routing, rails):
            copies = [c for rail, room in enumerate(rails) if (c := best_copy(rail, room))]
            # A rail that adds next to nothing is not worth its messages.
            limit = min((copy.routing.busiest for copy in copies), default=0.0) * 50
            options += [[c for c in copies if c.routing.busiest <= limit]] * bool(copies)
    best = _simplest(options, partial(_busiest, layout))
    return _plan(layout, task, _with_channels(layout, best, copy_of))


def _with_channels(
    layout: ServerLayout, best: list[_Routed], copy_of: Callable[[Variant], _Copy]
) -> list[_Routed]:
    """Return `best`, or if it leaves NICs idle, faster copies that are routed together."""
    if layout.channels == 1:
        return best
    runs = sum(len(hops) for *_, hops in best[0].copy.tables())
    busiest = partial(_busiest, layout)
    for cycles in _cycle_sets(layout):
        at_limit = layout.least_busiest(_loads(best)) * _WORTHWHILE >= busiest(best)
        if at_limit or len(cycles) * layout.channels * runs > _MAX_CHANNEL_RUNS:
            break
        rails = range(layout.channels)
        channels = [copy_of(Variant(rail, cycle=cycle)) for cycle in cycles for rail in rails]
        best = _simplest([best, *_route_together(layout, channels)], busiest)
    return best


def _cycle_sets(layout: ServerLayout) -> Iterator[list[list[int]]]:
    """Yield ever more ways to go around a server: one, both directions, and over all its cables."""
    places = list(range(layout.servers.shape[1]))
    yield [places]
    if len(places) > 2:
        yield [places, places[::-1]]
    if layout.inner_cycles:
        yield layout.inner_cycles


def _simplest(options: Iterable[_Option], busiest: Callable[[_Option], float]) -> _Option:
    """Return the fastest option, where a later one must be faster by enough."""
    best, *others = options
    for option in others:
        if busiest(option) * _WORTHWHILE < busiest(best):
            best = option
    return best


def _hosts(layout: ServerLayout, pairs: Ints) -> tuple[Ints, Ints]:
    """Return the hosts that send and the hosts that receive, given hops as in `_Copy.hops`."""
    vertices, count = np.array(layout.graph.vertices), len(layout.network.ranks)
    return vertices[pairs // count], vertices[pairs % count]


def _route(layout: ServerLayout, copy: _Copy, capacity: Floats | None) -> _Routed | None:
    graph, ring = layout.graph, layout.ring
    pairs, loads = copy.hops
    sources, targets = _hosts(layout, pairs)
    found = list(routings(graph, sources, targets, loads, capacity))
    after = dict(zip(ring.order, ring.order[1:] + ring.order[:1], strict=True))
    hops = list(zip(sources.tolist(), targets.tolist(), strict=True))
    if capacity is None and all(target in (source, after[source]) for source, target in hops):
        # The search for the ring found routes too.
        onward = dict(zip(ring.order, ring.hops, strict=True))
        found.insert(0, Routing.of(graph, [() if a == b else onward[a] for a, b in hops], loads))
    if not found:
        return None
    best = _simplest(found, lambda routing: routing.busiest)
    return _Routed(copy, best, 1 / (best.busiest or 1.0))


def _route_together(layout: ServerLayout, copies: Sequence[_Copy]) -> Iterator[list[_Routed]]:
    """Route equal copies around each other's load, so that they spread over all ports."""
    pairs, loads = (np.concatenate(each) for each in zip(*(c.hops for c in copies), strict=True))
    order = np.argsort(-loads.round(12), kind="stable")
    for joint in routings(layout.graph, *_hosts(layout, pairs[order]), loads[order]):
        paths = (joint.paths[hop] for hop in np.argsort(order).tolist())
        yield [
            _Routed(copy, Routing.of(layout.graph, list(islice(paths, len(own))), own), 1.0)
            for copy in copies
            for own in [copy.hops[1]]
        ]


def _has_room_backwards(layout: ServerLayout, loads: Floats) -> bool:
    """Say whether the links' other directions could take some of the load."""
    graph = layout.graph
    if graph.opposite is None:
        return True
    evened = (loads + loads[graph.opposite]) / 2 / graph.capacity
    return bool(evened.max(initial=0.0) * _WORTHWHILE < (loads / graph.capacity).max(initial=0.0))


def _leaves_ports_idle(layout: ServerLayout, routing: Routing, rails: Sequence[Floats]) -> bool:
    """Say whether a port is the bottleneck while others have room."""
    ports = ~np.all(rails, axis=0)
    loads, capacity = routing.loads[ports], layout.graph.capacity[ports]
    limiting = (loads / capacity).max() * _WORTHWHILE > routing.busiest
    return bool(limiting and loads.sum() / capacity.sum() * _WORTHWHILE < routing.busiest)


def _shares(copies: Sequence[_Routed]) -> Floats:
    weights: Floats = np.array([copy.weight for copy in copies])
    return weights / float(weights.sum())


def _loads(copies: Sequence[_Routed]) -> Floats:
    loads: Floats = _shares(copies) @ np.array([copy.routing.loads for copy in copies])
    return loads


def _busiest(layout: ServerLayout, copies: Sequence[_Routed]) -> float:
    return float((_loads(copies) / layout.graph.capacity).max(initial=0.0))


def _plan(layout: ServerLayout, task: Task, copies: Sequence[_Routed]) -> Plan:
    busiest = _busiest(layout, copies)
    table, roots, rates = RouteTable(), [], []
    phases: dict[bool, list[Runs]] = {True: [], False: []}
    trees = 0
    for share, (copy, routing, _) in zip(_shares(copies) / (busiest or 1.0), copies, strict=True):
        check_cancelled()
        pairs, routes = _number_routes(layout, table, copy, routing)
        counts = [len(part.roots) for part in copy.parts]
        for place, inward, runs, hops in copy.tables():
            before = trees + sum(counts[:place])
            numbers = routes[np.searchsorted(pairs, hops)]
            phases[inward].append(Runs(runs[CHILD], numbers, runs[STEP], *runs[FIRST:] + before))
        roots += [part.roots for part in copy.parts]
        rates += [np.full(count, share / len(counts) / count) for count in counts]
        trees += sum(counts)
    forest = Forest(
        len(layout.network.ranks),
        np.concatenate(rates),
        np.concatenate(roots, dtype=np.int32),
        Runs.joined(phases[True]) if task.collective.inward else None,
        Runs.joined(phases[False]) if task.collective.outward else None,
    )
    rate = 1 / busiest if busiest else math.inf
    return replace(task.empty_plan(rate), routes=table.routes(), trees=forest)


def _number_routes(
    layout: ServerLayout, table: RouteTable, copy: _Copy, routing: Routing
) -> tuple[Ints, Edges]:
    """Return the copy's hops in ascending order, and the route of each."""
    graph, pairs = layout.graph, copy.hops[0]
    heads, order = graph.heads.tolist(), np.argsort(pairs)
    routes = []
    for hop, pair in zip(order.tolist(), pairs[order].tolist(), strict=True):
        source, target = divmod(pair, copy.rank_count)
        path = [graph.vertices[source], *(heads[arc] for arc in routing.paths[hop])]
        routes.append(table.add(graph.route(source, path, target)))
    return pairs[order], np.array(routes, dtype=np.int32)
