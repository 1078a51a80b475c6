"""Turns a plan into one program for each member, as csrc/collectives/program.h reads it. Pure."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from itertools import accumulate, pairwise

from allsum._core import WHOLE
from allsum.plans import COLLECTIVES, Plan, Tree
from allsum.plans.chunking import ChunkRule
from allsum.plans.forest import Edges
from allsum.runtime.programs.writer import Writer
from allsum.runtime.routing.table import Route, RoutingTable


class Ride(IntEnum):
    """Whether a call's data rides on the exchange, and how it is reduced there."""

    NONE = 0
    FOLDED = 1  # At every step.
    GATHERED = 2  # At the end, in the order of the members.


@dataclass(slots=True)
class _Edge:
    route: Route
    stream: int
    bundle: int = 0


@dataclass(slots=True)
class _Node:
    span: tuple[int, int] = (0, WHOLE)
    input: int | None = None
    output: int | None = None
    children: list[int] = field(default_factory=list)
    own_place: int = 0
    parent: _Edge | None = None
    completes: bool = False
    feeder: int | None = None
    followers: list[_Edge] = field(default_factory=list)


class Lowering:
    """Lowers plans that were made on `routing.network_for(members)`."""

    def __init__(self, routing: RoutingTable, members: Sequence[int]) -> None:
        self._routing, self._members = routing, members
        self.network, self._meaning = routing.network_for(members)

    def programs(self, plan: Plan, *, in_order: bool = False) -> list[bytes]:
        """Return each member's program.

        A member adds its children to its own input, or if `in_order` takes its turn among them.
        """
        hops = cache(lambda index: self._hops(plan.routes[index]))
        builder = _Builder(self._members, plan, hops, in_order)
        if plan.paths:
            builder.add_paths()
        else:
            builder.add_trees()
        rule = ChunkRule.of(plan)
        return [_encode(rule, nodes) for nodes in builder.nodes]

    def riding_programs(self, ride: Ride) -> list[bytes]:
        """Return the programs that put a call's data on the exchange."""
        return [_encode(ChunkRule(), [], ride)] * len(self._members)

    def message_program(self, routes: Sequence[tuple[float, Sequence[int]]]) -> bytes:
        """Return the program that spreads a message over (rate, route) pairs."""
        rates = [rate for rate, _ in routes] if len(routes) > 1 else [1.0]
        hops = [self._hops(route) for _, route in routes]
        nodes = [
            _Node(span, input=0, followers=[_Edge(route, 0)])
            for span, route in zip(_spans(rates), hops, strict=True)
        ]
        relays = max(map(len, hops)) - 1
        rule = ChunkRule.for_pipeline(self.network, sum(rates), relays) if relays else ChunkRule()
        return _encode(rule, nodes)

    def _hops(self, route: Sequence[int]) -> Route:
        nodes = [self._meaning[node] for node in route]
        return self._routing.follow(self._members[route[0]], self._members[route[-1]], nodes)


class _Builder:
    """Gives out nodes. A member numbers its incoming streams in the order of its nodes."""

    def __init__(
        self, members: Sequence[int], plan: Plan, hops: Callable[[int], Route], in_order: bool
    ) -> None:
        self._members, self._plan, self._hops, self._in_order = members, plan, hops, in_order
        self._bundles: dict[tuple[bool, int, int], int] = {}
        self.nodes: list[list[_Node]] = [[] for _ in members]
        self._streams = [0] * len(members)

    def add_trees(self) -> None:
        parted = self._plan.collective in ("all-gather", "reduce-scatter")
        by_part = defaultdict(list)
        for tree in self._plan.trees:
            by_part[self._owner(tree) if parted else 0].append(tree)
        for part, trees in by_part.items():
            for tree, span in zip(trees, _spans([tree.rate for tree in trees]), strict=True):
                self._add_tree(tree, span, part)

    def _add_tree(self, tree: Tree, span: tuple[int, int], part: int) -> None:
        nodes = [_Node(span) for _ in self._members]
        if tree.reduce is None:
            nodes[tree.root].input = 0
        else:
            for node in nodes:
                node.input = part
            for member, parent, edge in self._edges(tree.reduce, tree.reduce_steps, inward=True):
                nodes[parent].children.append(self._members[member])
                nodes[parent].own_place += self._in_order and member < parent
                nodes[member].parent = edge
        kind = COLLECTIVES[self._plan.collective]
        if kind.outward:
            for node in nodes:
                node.output = part
            if kind.name == "broadcast":
                nodes[tree.root].output = None
        else:
            nodes[self._owner(tree)].output = 0
        for feeder, member, edge in self._edges(tree.broadcast, tree.broadcast_steps, inward=False):
            nodes[member].feeder = self._members[feeder]
            if kind.outward:
                nodes[feeder].followers.append(edge)
            else:
                nodes[feeder].parent, nodes[feeder].completes = edge, True
        for own, node in zip(self.nodes, nodes, strict=True):
            own.append(node)

    def _owner(self, tree: Tree) -> int:
        """Return whose slice it is. A sum in a fixed order may be finished elsewhere."""
        if COLLECTIVES[self._plan.collective].outward or tree.broadcast is None:
            return tree.root
        return int(tree.broadcast.argmax()) if tree.broadcast.max() >= 0 else tree.root

    def _edges(
        self, routes: Edges | None, steps: Edges | None, *, inward: bool
    ) -> Iterator[tuple[int, int, _Edge]]:
        """Yield the sender, the receiver and the edge, for one phase of a tree."""
        for member, route in enumerate([] if routes is None else routes.tolist()):
            if route >= 0:
                source, *_, target = self._plan.routes[route]
                edge = _Edge(self._hops(route), self._new_stream(target))
                if steps is not None and steps[member] >= 0:
                    key = inward, route, int(steps[member])
                    edge.bundle = self._bundles.setdefault(key, len(self._bundles) + 1)
                yield source, target, edge

    def add_paths(self) -> None:
        plan = self._plan
        by_pair = defaultdict(list)
        for path in plan.paths:
            route = plan.routes[path.route]
            by_pair[route[0], route[-1]].append(path)

        def parts(source: int, target: int) -> tuple[int, int]:
            return (
                0 if plan.collective == "gather" else target,
                0 if plan.collective == "scatter" else source,
            )

        for (source, target), paths in by_pair.items():
            part_in, part_out = parts(source, target)
            self.nodes[target].append(_Node(output=part_out, feeder=self._members[source]))
            stream = self._new_stream(target)
            for path, span in zip(paths, _spans([path.rate for path in paths]), strict=True):
                edge = _Edge(self._hops(path.route), stream)
                self.nodes[source].append(_Node(span, input=part_in, followers=[edge]))
        for member in range(len(self._members)) if plan.root is None else [plan.root]:
            self.nodes[member].append(_Node((0, WHOLE), *parts(member, member)))

    def _new_stream(self, receiver: int) -> int:
        self._streams[receiver] += 1
        return self._streams[receiver] - 1


def _spans(rates: Sequence[float]) -> Iterable[tuple[int, int]]:
    sums = list(accumulate(rates, initial=0.0))
    return pairwise(round(WHOLE * (each / sums[-1])) for each in sums)


def _encode(rule: ChunkRule, nodes: Sequence[_Node], ride: Ride = Ride.NONE) -> bytes:
    words = Writer(ride, *rule, len(nodes))

    def add_edges(edges: Sequence[_Edge]) -> None:
        words.add(len(edges))
        for edge in edges:
            words.add_list(edge.route)
            words.add(edge.stream, edge.bundle)

    for node in nodes:
        words.add_optional(node.input)
        words.add_optional(node.output)
        words.add(*node.span)
        words.add_list(node.children)
        words.add(node.own_place)
        add_edges([node.parent] if node.parent else [])
        words.add(node.completes)
        words.add_optional(node.feeder)
        add_edges(node.followers)
    return bytes(words)
