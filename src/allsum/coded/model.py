"""The broadcast medium, and the `Schedule` of packets that its nodes send.

Every value is cut into two *pieces* of equal length. A *packet* is the XOR of a few pieces, and is
as long as one. Nodes are numbered row by row on a torus, of which a ring is the case of one row.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
_Number = TypeVar("_Number", int, Numbers)

ALL_GATHER, ALL_TO_ALL = "all-gather", "all-to-all"
NO_PIECE = -1


@dataclass(frozen=True, slots=True)
class Medium:
    """Nodes whose broadcasts reach `distance` nodes each way along their row and their column."""

    rows: int
    columns: int
    distance: int

    @property
    def nodes(self) -> int:
        return self.rows * self.columns

    def shift(self, node: _Number, by: int) -> _Number:
        """Return where `node` goes under the rotation that takes node 0 to node `by`."""
        row = (node // self.columns + by // self.columns) % self.rows
        return row * self.columns + (node + by) % self.columns

    def neighbours(self, node: int = 0) -> list[int]:
        """Return the nodes that `node` hears, which also hear it, nearest first."""
        steps = [sign * step for step in range(1, self.distance + 1) for sign in (1, -1)]
        offsets = [step % self.columns for step in steps]
        offsets += [step % self.rows * self.columns for step in steps]
        return [self.shift(offset, node) for offset in dict.fromkeys(offsets) if offset]


class Piece(NamedTuple):
    """Half 0 or 1 of a file's value for the node `target`, or for every node if that is None."""

    file: int
    target: int | None
    half: int


@dataclass(frozen=True, eq=False)
class Schedule:
    """What every node broadcasts, in order. `packets(node)` lists it.

    All nodes act alike up to rotation, so only node 0 is described: it maps the files `held`, and
    its packet q is the XOR of the pieces in `terms[q]`. A piece's number is
    `(file * targets + target) * 2 + half`. Two schedules with the same content are equal.
    """

    collective: str
    medium: Medium
    held: tuple[int, ...]
    terms: Numbers

    def __post_init__(self) -> None:
        self.terms.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    @cached_property
    def _content(self) -> tuple[object, ...]:
        return self.collective, self.medium, self.held, self.terms.shape, self.terms.tobytes()

    @property
    def targets(self) -> int:
        """How many values a file gives."""
        return self.medium.nodes if self.collective == ALL_TO_ALL else 1

    @property
    def communication_load(self) -> Fraction:
        """How many values' worth of bytes each node broadcasts."""
        return Fraction(len(self.terms), 2)

    def files(self, node: int) -> tuple[int, ...]:
        """Return the files that a node maps, starting with the one of its own number."""
        return tuple(self.medium.shift(file, node) for file in self.held)

    def packets(self, node: int) -> list[tuple[Piece, ...]]:
        """Return a node's packets, each as the pieces whose XOR it is."""
        rows = rotate(self, self.terms, node).tolist()
        return [tuple(piece_of(self, each) for each in row if each != NO_PIECE) for row in rows]


def piece_of(schedule: Schedule, number: int) -> Piece:
    """Return the piece that has this number."""
    file, target = divmod(number // 2, schedule.targets)
    return Piece(file, target if schedule.collective == ALL_TO_ALL else None, number % 2)


def rotate(schedule: Schedule, pieces: Numbers, node: int) -> Numbers:
    """Return the pieces that are to `node` what `pieces` are to node 0."""
    targets = schedule.targets
    file, target = np.divmod(pieces >> 1, targets)
    value = schedule.medium.shift(file, node) * targets + (target + node) % targets
    return np.where(pieces == NO_PIECE, NO_PIECE, value * 2 + (pieces & 1))
