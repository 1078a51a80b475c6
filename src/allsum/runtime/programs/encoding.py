"""Encodes a `Program` for each member of a group, as csrc/collectives/program.h reads it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise

from allsum._core.programs import WHOLE
from allsum.cancellation import check_cancelled
from allsum.plans.chunking import ChunkRule
from allsum.plans.program import Program, Slice, TreeEdge, TreeNode
from allsum.runtime.programs.inline import InlineMode
from allsum.runtime.programs.writer import Writer
from allsum.runtime.routing.table import Route, RoutingTable

_Address = tuple[int, ...]  # What `_address` returns.


class ProgramEncoder:
    """Encodes programs that were planned on `network`, the part that the members can use."""

    def __init__(self, routing: RoutingTable, members: Sequence[int]) -> None:
        self._routing, self._members = routing, members
        self.network, self._job_nodes = routing.network_for(members)

    def encode(self, program: Program) -> list[bytes]:
        """Return each member's part of the program."""
        by_part = defaultdict(list)
        for each in program.slices():
            by_part[each.part].append(each)
        addresses = _Addresses(cache(lambda route: self._hops(program.routes[route])))
        nodes: list[list[bytes]] = [[] for _ in self._members]
        for slices in by_part.values():
            if program.collective.personal and slices[0].edges:
                self._add_paths(nodes, slices, addresses)
                continue
            for each in slices:
                check_cancelled()
                found = addresses.assign(each.edges)
                for member, node in each.nodes.items():
                    nodes[member].append(self._node(node, each.start, each.stop, found))
        return [_join(program.chunk_rule, own) for own in nodes]

    def encode_inline(self, mode: InlineMode) -> list[bytes]:
        """Return the programs that send a call's payload inside the consistency check."""
        return [_join(ChunkRule(), [], mode)] * len(self._members)

    def encode_message(self, routes: Sequence[tuple[float, Sequence[int]]]) -> bytes:
        """Return the sender's program, which spreads a message over (rate, route) pairs."""
        # Inside a machine there is one route, and its rate is infinite.
        rates = [rate for rate, _ in routes] if len(routes) > 1 else [1.0]
        sums = list(accumulate(rates, initial=0.0))
        nodes, relays = [], 0
        for (start, stop), (_, route) in zip(pairwise(sums), routes, strict=True):
            edge, hops = TreeEdge(route[0], route[-1], 0, -1, adds=False), self._hops(route)
            node = TreeNode(input=0, bcast_children=[edge])
            nodes.append(
                self._node(node, start / sums[-1], stop / sums[-1], {edge: _address(hops, 0)})
            )
            relays = max(relays, len(hops) - 1)
        rule = ChunkRule.for_pipeline(self.network, sums[-1], relays) if relays else ChunkRule()
        return _join(rule, nodes)

    def _add_paths(
        self, nodes: list[list[bytes]], slices: Sequence[Slice], addresses: "_Addresses"
    ) -> None:
        """Add the paths between two members. The receiver takes them as one incoming edge."""
        check_cancelled()
        source, target, *_ = slices[0].edges[0]
        index = addresses.next_index(target)
        nodes[target].append(self._node(slices[0].nodes[target], 0.0, 1.0, {}))
        for each in slices:
            found = {edge: _address(addresses.hops(edge.route), index) for edge in each.edges}
            nodes[source].append(self._node(each.nodes[source], each.start, each.stop, found))

    def _node(
        self, node: TreeNode, start: float, stop: float, addresses: Mapping[TreeEdge, _Address]
    ) -> bytes:
        parents, children = [node.reduce_parent] if node.reduce_parent else [], node.bcast_children
        # A root with no output keeps its result in scratch memory, and so sends it as a sum.
        completes = bool(children and node.reduce_children and node.output is None)
        if completes:
            parents, children = children, []
        # An optional number is written plus one, or as zero. A list starts with its length.
        members, sources = self._members, node.reduce_children
        words = Writer(
            0 if node.input is None else node.input + 1,
            0 if node.output is None else node.output + 1,
            round(WHOLE * start),
            round(WHOLE * stop),
            len(sources),
            *[members[edge.source] for edge in sources],
            node.input_position,
            len(parents),
            *[word for edge in parents for word in addresses[edge]],
            completes,
            members[node.bcast_parent.source] + 1 if node.bcast_parent else 0,
            len(children),
            *[word for edge in children for word in addresses[edge]],
        )
        return bytes(words)

    def _hops(self, route: Sequence[int]) -> Route:
        nodes = [self._job_nodes[node] for node in route]
        return self._routing.follow(self._members[route[0]], self._members[route[-1]], nodes)


class _Addresses:
    """Numbers each receiver's incoming edges in the order of its nodes, as the executor does."""

    def __init__(self, hops: Callable[[int], Route]) -> None:
        self.hops = hops
        self._incoming = defaultdict[int, int](int)
        self._batches: dict[TreeEdge, int] = {}

    def next_index(self, receiver: int) -> int:
        self._incoming[receiver] += 1
        return self._incoming[receiver] - 1

    def assign(self, edges: Iterable[TreeEdge]) -> dict[TreeEdge, _Address]:
        found, batches = {}, self._batches
        for edge in edges:
            batch = batches.setdefault(edge, len(batches) + 1) if edge.step >= 0 else 0
            found[edge] = _address(self.hops(edge.route), self.next_index(edge.target), batch)
        return found


def _address(hops: Route, index: int, batch: int = 0) -> _Address:
    """Return the words for an edge that is number `index` at its receiver."""
    return len(hops), *hops, index, batch


def _join(rule: ChunkRule, nodes: Sequence[bytes], mode: InlineMode = InlineMode.NONE) -> bytes:
    return b"".join([bytes(Writer(mode, *rule, len(nodes))), *nodes])
