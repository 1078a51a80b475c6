"""From a program whose slices have whole chunks to one ordered list of messages between GPUs.

A message comes after all those that it needs. Sums go to the output, or to scratch where the output
has no room, and never to the input. So one list serves both in and out of place. A GPU adds its
children's messages in the order of that list.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allsum.network.graph import Graph, Route
from allsum.plans.msccl.algo import Address
from allsum.plans.msccl.rules import MAX_COUNT
from allsum.plans.program import Program, Slice, TreeEdge

Stops = Sequence[Sequence[int]]  # For each route, what `stops` returns.


@dataclass(slots=True)
class Message:
    """Chunks from `source` on the sender, plus `addend` if any, to `target` on the receiver.

    `before_send` and `before_receive` list the earlier messages that wrote what each end reads.
    """

    sender: int
    receiver: int
    source: Address
    addend: Address | None
    target: Address
    count: int
    before_send: list[int]
    before_receive: list[int]


class _Piece(NamedTuple):
    """As many of a slice's chunks as one step can take. `offset` is within its part."""

    slice: Slice
    offset: int
    size: int


class _Hop(NamedTuple):
    """One piece passed on once. Sorted, hops are in an order in which they can happen."""

    broadcasts: bool
    round: int
    leg: int  # Above 0 after a rank that only relays.
    turn: int  # Orders a round's pairs so that each rank sends and receives once at a time.
    sender: int
    receiver: int
    piece: int
    edge: TreeEdge


def stops(graph: Graph, route: Route) -> list[int]:
    """Return the ranks that handle a route's data: its ends, and one on each host between."""
    ranks = [route[0]]
    for node in route[1:-1]:
        host = graph.vertices[node]
        if host < graph.host_count and host not in (graph.vertices[r] for r in (*ranks, route[-1])):
            ranks.append(node if node in graph.members[host] else graph.members[host][0])
    return [*ranks, route[-1]]


def list_messages(
    program: Program, routes: Stops, counts: Sequence[int]
) -> tuple[list[Message], list[int]]:
    """Return the messages, and each rank's chunks of scratch. `counts` has each slice's chunks."""
    slices = program.slices([count > 0 for count in counts])
    used = sorted(zip(slices, filter(None, counts), strict=True), key=lambda pair: pair[0].part)
    pieces, filled = [], Counter[int]()
    for each, count in used:
        for start in range(0, count, MAX_COUNT):
            pieces.append(_Piece(each, filled[each.part] + start, min(MAX_COUNT, count - start)))
        filled[each.part] += count
    buffers = _Buffers(pieces, filled[0], program.rank_count)
    hops = sorted(_hops(pieces, routes, program.rank_count))
    for _, together in itertools.groupby(hops, key=lambda hop: hop[:6]):
        first = len(buffers.messages)
        for hop in together:
            buffers.add(hop, may_merge=len(buffers.messages) > first)
    return buffers.messages, buffers.scratch


def _hops(pieces: Sequence[_Piece], routes: Stops, rank_count: int) -> Iterator[_Hop]:
    for (index, piece), adds in itertools.product(enumerate(pieces), (True, False)):
        for number, edge in piece.slice.rounds(adds=adds):
            for leg, (a, b) in enumerate(itertools.pairwise(routes[edge.route])):
                yield _Hop(not adds, number, leg, (a - b) % rank_count, a, b, index, edge)


class _Buffers:
    """Follows where each rank holds each piece, and which message put it there."""

    def __init__(self, pieces: Sequence[_Piece], part_chunks: int, rank_count: int) -> None:
        self._pieces, self._part_chunks = pieces, part_chunks
        self._held: dict[tuple[int, int], tuple[Address, list[int]]] = {}
        self._relayed: dict[tuple[int, TreeEdge], tuple[Address, list[int]]] = {}
        self.messages: list[Message] = []
        self.scratch = [0] * rank_count

    def add(self, hop: _Hop, may_merge: bool) -> None:
        piece, arrives = self._pieces[hop.piece], hop.receiver == hop.edge.target
        source, before_send = (
            self._relayed[hop.piece, hop.edge] if hop.leg else self._holding(hop.piece, hop.sender)
        )
        addend: Address | None = None
        before_receive: list[int] = []
        if arrives and hop.edge.adds:
            addend, before_receive = self._holding(hop.piece, hop.receiver)
        output = piece.slice.nodes[hop.receiver].output if arrives else None
        if addend and before_receive:
            target = addend
        elif output is not None:
            target = "o", output * self._part_chunks + piece.offset
        else:
            target = "s", self.scratch[hop.receiver]
            self.scratch[hop.receiver] += piece.size
        ends, needs = (hop.sender, hop.receiver), (list(before_send), list(before_receive))
        message = Message(*ends, source, addend, target, piece.size, *needs)
        if not (may_merge and _extend(self.messages[-1], message)):
            self.messages.append(message)
        if arrives:
            self._held[hop.piece, hop.receiver] = target, [len(self.messages) - 1]
        else:
            self._relayed[hop.piece, hop.edge] = target, [len(self.messages) - 1]

    def _holding(self, index: int, rank: int) -> tuple[Address, list[int]]:
        piece = self._pieces[index]
        start = (piece.slice.nodes[rank].input or 0) * self._part_chunks
        return self._held.get((index, rank), (("i", start + piece.offset), []))


def _extend(first: Message, second: Message) -> bool:
    """Make one message of two, if the second's chunks follow the first's at both ends."""
    addresses = (first.source, first.addend, first.target)
    following = tuple(each and (each[0], each[1] + first.count) for each in addresses)
    if following != (second.source, second.addend, second.target):
        return False
    if first.count + second.count > MAX_COUNT:
        return False
    first.count += second.count
    first.before_send += second.before_send
    first.before_receive += second.before_receive
    return True
