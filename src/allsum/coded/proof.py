"""Proves over GF(2) that a schedule works. It is independent of the rules that made it.

All nodes send packet q, and then each reads its neighbours' packets q, nearest first. A packet is
an equation, and one with a single unknown piece is solved for it. The solved equations form a
triangular system, so they hold for any values. Every node is node 0 rotated, so node 0's proof is
everyone's. The proof is also what a rank runs to decode.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from allsum.coded.model import NO_PIECE, Schedule, piece_of, rotate
from allsum.errors import Error

_EQUATIONS_AT_ONCE = 1 << 16


class ScheduleError(Error):
    """A schedule has a node send what it does not know, or a node cannot decode a value."""


class Deduction(NamedTuple):
    """Node 0 learns `piece` from a neighbour's packet, the XOR of `terms`: it knows the others."""

    packet: int
    neighbour: int  # A place in `Medium.neighbours()`.
    piece: int
    terms: list[int]


def check(schedule: Schedule) -> None:
    """Raise `ScheduleError` unless each node can make its packets and decode all that it needs."""
    for _ in _solve(schedule):
        pass


def deductions(schedule: Schedule) -> list[Deduction]:
    """Return the whole proof, in order."""
    return [Deduction(*step) for step in _solve(schedule)]


def _solve(schedule: Schedule) -> Iterator[tuple[int, int, int, list[int]]]:
    nodes, count = schedule.medium.nodes, schedule.medium.nodes * schedule.targets * 2
    if schedule.terms.size and not NO_PIECE <= schedule.terms.min() <= schedule.terms.max() < count:
        raise ScheduleError(f"a packet names a piece outside 0 to {count - 1}")
    known = bytearray(count + 1)
    known[NO_PIECE] = True
    by_file = np.frombuffer(known, np.bool_)[:count].reshape(nodes, schedule.targets, 2)
    by_file[list(schedule.held)] = True
    for packet, (own, *heard) in enumerate(_equations(schedule)):
        for piece in own:
            if not known[piece]:
                what = piece_of(schedule, piece)
                raise ScheduleError(f"node 0 does not know {what} when it sends packet {packet}")
        for neighbour, terms in enumerate(heard):
            # A piece that appears twice cancels itself, and counts as two unknowns here.
            unknown = [piece for piece in terms if not known[piece]]
            if len(unknown) == 1:
                known[unknown[0]] = True
                yield packet, neighbour, unknown[0], terms
    for file, half in np.argwhere(~by_file[:, 0]).tolist():
        what = piece_of(schedule, file * schedule.targets * 2 + half)
        raise ScheduleError(f"node 0 cannot decode {what} from what it hears")


def _equations(schedule: Schedule) -> Iterator[list[list[int]]]:
    """Yield, for each q, the terms of packet q of node 0 and of each of its neighbours."""
    senders = [0, *schedule.medium.neighbours()]
    step = max(_EQUATIONS_AT_ONCE // len(senders), 1)
    for start in range(0, len(schedule.terms), step):
        terms = schedule.terms[start : start + step]
        yield from np.stack([rotate(schedule, terms, node) for node in senders], axis=1).tolist()
