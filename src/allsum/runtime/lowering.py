"""Turns a plan into one program for each member, as csrc/engine/program.h reads it. Pure."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise

from allsum._core import WHOLE
from allsum.network import Network
from allsum.plans import Plan, Tree, depth
from allsum.runtime.fabric import Fabric, Route
from allsum.runtime.words import Words

# What one more frame costs: about this much of a link's time, and its headers.
_FRAME_S = 10e-6
_FRAME_BYTES = 128
_MAX_CHUNK = 256 << 10
# Each stream may hold two chunks without borrowing from the pool. Together they stay under this.
_RESERVE_BYTES = 16 << 20


@dataclass(slots=True)
class _Edge:
    route: Route
    stream: int


@dataclass(slots=True)
class _Node:
    span: tuple[int, int] = (0, WHOLE)
    input: int | None = None
    output: int | None = None
    children: list[int] = field(default_factory=list)
    parent: _Edge | None = None
    feeder: int | None = None
    followers: list[_Edge] = field(default_factory=list)


class Lowering:
    """Lowers plans that were made on `fabric.network_for(members)`."""

    def __init__(self, fabric: Fabric, members: Sequence[int]) -> None:
        self._fabric, self._members = fabric, members
        self.network, self._meaning = fabric.network_for(members)

    def programs(self, plan: Plan) -> list[bytes]:
        """Return each member's program."""
        builder = _Builder(self._members, plan, cache(lambda index: self._hops(plan.routes[index])))
        if plan.paths:
            builder.add_paths()
        else:
            builder.add_trees()
        streams = max(sum(len(n.children) + len(n.followers) for n in own) for own in builder.nodes)
        max_chunk = min(max(_RESERVE_BYTES // (2 * streams), 1024), _MAX_CHUNK)
        scale = _chunk_scale(self.network, plan.rate, depth(plan))
        return [_encode(scale, max_chunk, nodes) for nodes in builder.nodes]

    def message_program(self, routes: Sequence[tuple[float, Sequence[int]]]) -> bytes:
        """Return the program that spreads a message over (rate, route) pairs."""
        rates = [rate for rate, _ in routes] if len(routes) > 1 else [1.0]
        hops = [self._hops(route) for _, route in routes]
        nodes = [
            _Node(span, input=0, followers=[_Edge(route, 0)])
            for span, route in zip(_spans(rates), hops, strict=True)
        ]
        relays = max(map(len, hops)) - 1
        scale = _chunk_scale(self.network, sum(rates), relays) if relays else _MAX_CHUNK
        return _encode(scale, _MAX_CHUNK, nodes)

    def _hops(self, route: Sequence[int]) -> Route:
        nodes = [self._meaning[node] for node in route]
        return self._fabric.follow(self._members[route[0]], self._members[route[-1]], nodes)


class _Builder:
    """Gives out nodes. A member numbers its incoming streams in the order of its nodes."""

    def __init__(self, members: Sequence[int], plan: Plan, hops: Callable[[int], Route]) -> None:
        self._members, self._plan, self._hops = members, plan, hops
        self.nodes: list[list[_Node]] = [[] for _ in members]
        self._streams = [0] * len(members)

    def add_trees(self) -> None:
        parted = self._plan.collective in ("all-gather", "reduce-scatter")
        by_part = defaultdict(list)
        for tree in self._plan.trees:
            by_part[tree.root if parted else 0].append(tree)
        for part, trees in by_part.items():
            for tree, span in zip(trees, _spans([tree.rate for tree in trees]), strict=True):
                self._add_tree(tree, span, part)

    def _add_tree(self, tree: Tree, span: tuple[int, int], part: int) -> None:
        nodes = [_Node(span) for _ in self._members]
        routes = self._plan.routes
        if tree.reduce is None:
            nodes[tree.root].input = 0
        else:
            for member, up in enumerate(tree.reduce.tolist()):
                nodes[member].input = part
                if up >= 0:
                    parent = routes[up][-1]
                    nodes[parent].children.append(self._members[member])
                    nodes[member].parent = self._edge(up, parent)
        if tree.broadcast is None:
            nodes[tree.root].output = 0
        else:
            for member, down in enumerate(tree.broadcast.tolist()):
                if down >= 0 or self._plan.collective != "broadcast":
                    nodes[member].output = part
                if down >= 0:
                    feeder = routes[down][0]
                    nodes[member].feeder = self._members[feeder]
                    nodes[feeder].followers.append(self._edge(down, member))
        for own, node in zip(self.nodes, nodes, strict=True):
            own.append(node)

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

    def _edge(self, route: int, receiver: int) -> _Edge:
        return _Edge(self._hops(route), self._new_stream(receiver))

    def _new_stream(self, receiver: int) -> int:
        self._streams[receiver] += 1
        return self._streams[receiver] - 1


def _spans(rates: Sequence[float]) -> Iterable[tuple[int, int]]:
    sums = list(accumulate(rates, initial=0.0))
    return pairwise(round(WHOLE * (each / sums[-1])) for each in sums)


def _chunk_scale(network: Network, rate: float, hops: int) -> int:
    """Return s such that chunks of sqrt(s * size) balance the pipeline's fill against frames."""
    bandwidth = statistics.median(link.bandwidth for link in network.links)
    frame_bytes = _FRAME_S * bandwidth + _FRAME_BYTES
    return int(min(frame_bytes * bandwidth / rate / max(hops, 1), 1 << 40)) + 1


def _encode(chunk_scale: int, max_chunk: int, nodes: Sequence[_Node]) -> bytes:
    words = Words(chunk_scale, max_chunk, len(nodes))

    def add_edges(edges: Sequence[_Edge]) -> None:
        words.add(len(edges))
        for edge in edges:
            words.add_list(edge.route)
            words.add(edge.stream)

    for node in nodes:
        words.add_optional(node.input)
        words.add_optional(node.output)
        words.add(*node.span)
        words.add_list(node.children)
        add_edges([node.parent] if node.parent else [])
        words.add_optional(node.feeder)
        add_edges(node.followers)
    return bytes(words)
