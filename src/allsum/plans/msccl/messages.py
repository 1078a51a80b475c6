"""From trees with whole chunks to one ordered list of messages between GPUs.

A message comes after all those that it needs. Reduce trees add into the output, or into scratch
where the output has no room, and never into the input. So one list serves in and out of place.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allsum.network.graph import Graph, Route
from allsum.plans.forest import Tree
from allsum.plans.model import Plan
from allsum.plans.msccl.program import Spot
from allsum.plans.msccl.rules import MAX_COUNT


@dataclass(slots=True)
class Message:
    """Chunks from `source` on the sender, plus `addend` if any, to `target` on the receiver.

    `before_send` and `before_receive` list the earlier messages that wrote what each end reads.
    """

    sender: int
    receiver: int
    source: Spot
    addend: Spot | None
    target: Spot
    count: int
    before_send: list[int]
    before_receive: list[int]


class _Piece(NamedTuple):
    """As many of a tree's chunks as one step can take."""

    tree: Tree
    offset: int
    size: int


class _Hop(NamedTuple):
    """One piece passed on once. Sorted, hops are in an order in which they can happen."""

    outward: bool
    level: int
    leg: int  # Above 0 after a rank that only relays.
    turn: int  # Takes a level's pairs so that each rank sends and receives once at a time.
    sender: int
    receiver: int
    piece: int
    child: int
    last: bool


def stops(graph: Graph, route: Route) -> list[int]:
    """Return the ranks that handle a route's data: its ends, and one on each host between."""
    ranks = [route[0]]
    for node in route[1:-1]:
        host = graph.vertices[node]
        if host < graph.host_count and host not in (graph.vertices[r] for r in (*ranks, route[-1])):
            ranks.append(node if node in graph.members[host] else graph.members[host][0])
    return [*ranks, route[-1]]


def list_messages(plan: Plan, counts: Sequence[int]) -> tuple[list[Message], list[int]]:
    """Return the messages, and the chunks of scratch that each rank needs."""
    used = [(tree, count) for tree, count in zip(plan.trees, counts, strict=True) if count]
    if plan.collective != "all-reduce":
        used.sort(key=lambda pair: pair[0].root)
    pieces, offset = [], 0
    for tree, count in used:
        for start in range(0, count, MAX_COUNT):
            pieces.append(_Piece(tree, offset + start, min(MAX_COUNT, count - start)))
        offset += count
    routes = [stops(plan.graph, route) for route in plan.routes]
    hops = (hop for index, piece in enumerate(pieces) for hop in _hops(piece.tree, index, routes))
    flow = _Flow(plan, pieces, offset)
    for _, together in itertools.groupby(sorted(hops), key=lambda hop: hop[:6]):
        first = len(flow.messages)
        for hop in together:
            flow.add(hop, may_merge=len(flow.messages) > first)
    return flow.messages, flow.scratch


def _hops(tree: Tree, piece: int, routes: list[list[int]]) -> Iterator[_Hop]:
    for outward, edges, steps in (
        (False, tree.reduce, tree.reduce_steps),
        (True, tree.broadcast, tree.broadcast_steps),
    ):
        if edges is None:
            continue
        ways = {rank: routes[edge] for rank, edge in enumerate(edges.tolist()) if edge >= 0}
        children: dict[int, list[int]] = {}
        for rank, way in ways.items():
            children.setdefault(way[0 if outward else -1], []).append(rank)
        order = list(children[tree.root])
        for rank in order:
            order += children.get(rank, ())
        ready = [0] * len(edges)
        for child in order if outward else reversed(order):
            way = ways[child]
            level = max(ready[way[0]], -1 if steps is None else int(steps[child]))
            ready[way[-1]] = max(ready[way[-1]], level + 1)
            for leg, (a, b) in enumerate(itertools.pairwise(way)):
                turn = (a - b) % len(edges)
                yield _Hop(outward, level, leg, turn, a, b, piece, child, b == way[-1])


class _Flow:
    """Follows where each rank holds each piece, and which message put it there."""

    def __init__(self, plan: Plan, pieces: list[_Piece], chunks: int) -> None:
        self._collective, self._pieces = plan.collective, pieces
        self._part = chunks // len(plan.network.ranks)
        self._held: dict[tuple[int, int], tuple[Spot, list[int]]] = {}
        self._relayed: dict[tuple[int, int], tuple[Spot, list[int]]] = {}
        self.messages: list[Message] = []
        self.scratch = [0] * len(plan.network.ranks)

    def add(self, hop: _Hop, may_merge: bool) -> None:
        piece = self._pieces[hop.piece]
        source, before_send = (
            self._relayed[hop.piece, hop.child] if hop.leg else self._holding(hop.piece, hop.sender)
        )
        addend: Spot | None = None
        before_receive: list[int] = []
        if not hop.last:
            target = self._allocate(hop.receiver, piece.size)
        elif hop.outward:
            target = "o", piece.offset
        else:
            addend, before_receive = self._holding(hop.piece, hop.receiver)
            target = addend if before_receive else self._room_for_sum(piece, hop.receiver)
        ends, needs = (hop.sender, hop.receiver), (list(before_send), list(before_receive))
        message = Message(*ends, source, addend, target, piece.size, *needs)
        if not (may_merge and _extend(self.messages[-1], message)):
            self.messages.append(message)
        if hop.last:
            self._held[hop.piece, hop.receiver] = target, [len(self.messages) - 1]
        else:
            self._relayed[hop.piece, hop.child] = target, [len(self.messages) - 1]

    def _holding(self, piece: int, rank: int) -> tuple[Spot, list[int]]:
        offset = self._pieces[piece].offset
        own = offset % self._part if self._collective == "all-gather" else offset
        return self._held.get((piece, rank), (("i", own), []))

    def _room_for_sum(self, piece: _Piece, rank: int) -> Spot:
        if self._collective == "all-reduce":
            return "o", piece.offset
        if rank == piece.tree.root:
            return "o", piece.offset % self._part
        return self._allocate(rank, piece.size)

    def _allocate(self, rank: int, count: int) -> Spot:
        self.scratch[rank] += count
        return "s", self.scratch[rank] - count


def _extend(first: Message, second: Message) -> bool:
    """Make one message of two, if the second's chunks follow the first's at both ends."""
    spots = (first.source, first.addend, first.target)
    following = tuple(spot and (spot[0], spot[1] + first.count) for spot in spots)
    if following != (second.source, second.addend, second.target):
        return False
    if first.count + second.count > MAX_COUNT:
        return False
    first.count += second.count
    first.before_send += second.before_send
    first.before_receive += second.before_receive
    return True
