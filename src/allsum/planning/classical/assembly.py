"""From sketches to a plan: routes for the edges, a copy on each rail, and the rate."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from allsum.cancellation import check_cancelled
from allsum.network.graph import Floats, Ints
from allsum.planning.classical.layout import Layout
from allsum.planning.classical.routing import Routing, routings
from allsum.planning.classical.sketch import CHILD, FIRST, PARENT, STEP, STOP, Sketch
from allsum.plans import Plan
from allsum.plans.collectives import Collective
from allsum.plans.forest import Edges, Forest, Runs
from allsum.plans.routes import RouteTable

# More messages or longer routes must buy this much rate.
_WORTHWHILE = 1.05
_Option = TypeVar("_Option")


@dataclass(frozen=True, slots=True)
class Variant:
    """Which copy of an algorithm to draw."""

    rail: int | None  # None for the only copy, which may use any port.
    backwards: bool


@dataclass(frozen=True, eq=False)
class _Copy:
    """Sketches that share the buffer equally, as the hops between ranks that they need."""

    sketches: Sequence[Sketch]
    collective: Collective
    rank_count: int

    def tables(self) -> Iterator[tuple[int, bool, Edges, Ints]]:
        """Yield each table of runs: its sketch's place, whether it reduces, and its runs' hops."""
        for place, sketch in enumerate(self.sketches):
            for wanted, inward, table, sender, receiver in (
                (self.collective.inward, True, sketch.reduce, CHILD, PARENT),
                (self.collective.outward, False, sketch.broadcast, PARENT, CHILD),
            ):
                if wanted:
                    yield place, inward, table, table[sender] * self.rank_count + table[receiver]

    @cached_property
    def hops(self) -> tuple[Ints, Floats]:
        """Each pair of ranks, as one number, and the share of the buffer that it carries."""
        keys, loads = [], []
        for place, _, table, hops in self.tables():
            trees = len(self.sketches) * len(self.sketches[place].roots)
            keys.append(hops)
            loads.append((table[STOP] - table[FIRST]) / trees)
        pairs, which = np.unique(np.concatenate(keys), return_inverse=True)
        totals = np.bincount(which, np.concatenate(loads)).astype(np.float64)
        heaviest_first = np.argsort(-totals.round(12), kind="stable")
        return pairs[heaviest_first], totals[heaviest_first]


_Routed = tuple[_Copy, Routing]


def assemble(
    layout: Layout,
    name: str,
    collective: Collective,
    root: int | None,
    draw: Callable[[Variant], list[Sketch]],
    both_ways: bool,
) -> Plan:
    """Return the plan of the sketches that `draw` makes, with as many copies as raise its rate."""

    def best_copy(rail: int | None, capacity: Floats | None) -> _Routed | None:
        def options() -> Iterator[_Routed]:
            sketches: list[Sketch] = []
            for backwards in (False, True) if both_ways else (False,):
                check_cancelled()
                drawn = draw(Variant(rail, backwards))
                sketches = sketches + [s if root is None else s.rooted_at(root) for s in drawn]
                copy = _Copy(sketches, collective, len(layout.network.ranks))
                routing = _route(layout, copy, capacity)
                if routing is None:
                    return
                yield copy, routing
                if not _has_room_backwards(layout, routing):
                    return

        return _simplest(options(), lambda option: option[1].busiest)

    def arrangements() -> Iterator[list[_Routed]]:
        single = best_copy(None, None)
        assert single is not None, "every rank can reach every other"
        yield [single]
        for rails in layout.rails:
            if _leaves_ports_idle(layout, single[1], rails):
                copies = [c for rail, room in enumerate(rails) if (c := best_copy(rail, room))]
                # A rail that adds next to nothing is not worth its messages.
                limit = min((routing.busiest for _, routing in copies), default=0.0) * 50
                if copies:
                    yield [copy for copy in copies if copy[1].busiest <= limit]

    copies = _simplest(arrangements(), lambda copies: _busiest(layout, copies))
    assert copies is not None
    return _plan(layout, name, collective, root, copies)


def _simplest(options: Iterable[_Option], busiest: Callable[[_Option], float]) -> _Option | None:
    """Return the fastest option, where a later one must be faster by enough."""
    best = None
    for option in options:
        if best is None or busiest(option) * _WORTHWHILE < busiest(best):
            best = option
    return best


def _route(layout: Layout, copy: _Copy, capacity: Floats | None) -> Routing | None:
    graph, ring = layout.graph, layout.ring
    pairs, loads = copy.hops
    sources, targets = np.array(graph.vertices)[np.array(np.divmod(pairs, copy.rank_count))]
    found = list(routings(graph, sources, targets, loads, capacity))
    after = dict(zip(ring.order, ring.order[1:] + ring.order[:1], strict=True))
    hops = list(zip(sources.tolist(), targets.tolist(), strict=True))
    if capacity is None and all(target in (source, after[source]) for source, target in hops):
        # The search for the ring found routes too.
        onward = dict(zip(ring.order, ring.hops, strict=True))
        found.insert(0, Routing.of(graph, [() if a == b else onward[a] for a, b in hops], loads))
    return _simplest(found, lambda routing: routing.busiest)


def _has_room_backwards(layout: Layout, routing: Routing) -> bool:
    """Say whether the links' other directions could take some of the load."""
    graph = layout.graph
    if graph.opposite is None:
        return True
    evened = (routing.loads + routing.loads[graph.opposite]) / 2
    return bool((evened / graph.capacity).max(initial=0.0) * _WORTHWHILE < routing.busiest)


def _leaves_ports_idle(layout: Layout, routing: Routing, rails: Sequence[Floats]) -> bool:
    """Say whether a port is the bottleneck while others have room."""
    ports = ~np.all(rails, axis=0)
    loads, capacity = routing.loads[ports], layout.graph.capacity[ports]
    limiting = (loads / capacity).max() * _WORTHWHILE > routing.busiest
    return bool(limiting and loads.sum() / capacity.sum() * _WORTHWHILE < routing.busiest)


def _shares(copies: Sequence[_Routed]) -> Floats:
    rates: Floats = np.array([1 / (routing.busiest or 1.0) for _, routing in copies])
    return rates / float(rates.sum())


def _busiest(layout: Layout, copies: Sequence[_Routed]) -> float:
    loads = _shares(copies) @ np.array([routing.loads for _, routing in copies])
    return float((loads / layout.graph.capacity).max(initial=0.0))


def _plan(
    layout: Layout, name: str, collective: Collective, root: int | None, copies: Sequence[_Routed]
) -> Plan:
    busiest = _busiest(layout, copies)
    table, roots, rates = RouteTable(), [], []
    phases: dict[bool, list[Runs]] = {True: [], False: []}
    trees = 0
    for share, (copy, routing) in zip(_shares(copies) / (busiest or 1.0), copies, strict=True):
        check_cancelled()
        pairs, routes = _number_routes(layout, table, copy, routing)
        counts = [len(sketch.roots) for sketch in copy.sketches]
        for place, inward, runs, hops in copy.tables():
            before = trees + sum(counts[:place])
            numbers = routes[np.searchsorted(pairs, hops)]
            phases[inward].append(Runs(runs[CHILD], numbers, runs[STEP], *runs[FIRST:] + before))
        roots += [sketch.roots for sketch in copy.sketches]
        rates += [np.full(count, share / len(counts) / count) for count in counts]
        trees += sum(counts)
    forest = Forest(
        len(layout.network.ranks),
        np.concatenate(rates),
        np.concatenate(roots, dtype=np.int32),
        Runs.joined(phases[True]) if collective.inward else None,
        Runs.joined(phases[False]) if collective.outward else None,
    )
    rate = 1 / busiest if busiest else math.inf
    return Plan(collective.name, layout.network, root, rate, table.routes(), forest, algorithm=name)


def _number_routes(
    layout: Layout, table: RouteTable, copy: _Copy, routing: Routing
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
