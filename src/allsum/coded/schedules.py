"""From a user's parameters to a `Schedule` and its lower bound."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral

from allsum.coded import rules
from allsum.coded.model import ALL_GATHER, ALL_TO_ALL, Medium, Schedule
from allsum.errors import InputError
from allsum.plans import collectives

# An all-to-all has up to nodes² / 2 packets, and its proof takes time in proportion.
MAX_NODES = {ALL_GATHER: 100_000, ALL_TO_ALL: 4_096}
PLACEMENTS = ("cyclic", "spread")


@dataclass(frozen=True, slots=True)
class RingLayout:
    """A medium, with each file mapped by `load` of its nodes."""

    medium: Medium
    load: int
    placement: str

    @classmethod
    def read(cls, nodes: object, load: object, distance: object, placement: object) -> "RingLayout":
        """Check a user's parameters. `nodes` is a count, or a torus's rows and columns."""
        if not isinstance(placement, str) or placement not in PLACEMENTS:
            raise InputError(f"the placement must be cyclic or spread, not {placement!r}")
        most = MAX_NODES[ALL_GATHER]
        if isinstance(nodes, Sequence) and not isinstance(nodes, str | bytes) and len(nodes) == 2:
            rows, columns = (_within("a side of the torus", side, 2, most) for side in nodes)
            _within("the number of nodes", rows * columns, 1, most)
            where = f"on a {rows}x{columns} torus"
        else:
            rows, columns = 1, _within("the number of nodes", nodes, 1, most)
            where = f"on a ring of {columns}"
        most_load, most_distance = cls(Medium(rows, columns, 1), 1, placement).limits
        load = _within(f"{where}, the load (how many nodes map each file)", load, 1, most_load)
        reach = f"{where}, the distance (how far a broadcast reaches)"
        medium = Medium(rows, columns, _within(reach, distance, 1, most_distance))
        return cls(medium, load, placement)

    @property
    def limits(self) -> tuple[int, int]:
        """The greatest load and distance that these nodes allow."""
        rows, columns = self.medium.rows, self.medium.columns
        return (1, min(rows, columns) // 2) if rows > 1 else (columns, max(columns // 2, 1))

    def schedule(self, collective: str, coded: bool = True) -> Schedule:
        """Return a collective's schedule. Coded or not, the files are placed alike."""
        collective, medium = self._check_collective(collective), self.medium
        if medium.rows > 1:
            return Schedule(collective, medium, (0,), rules.torus_all_gather(medium, coded))
        nodes, distance = medium.nodes, medium.distance
        runs = rules.best_runs(nodes, self.load, distance) if self.placement == "spread" else 1
        held, gaps = rules.place(nodes, self.load, runs)
        if collective == ALL_TO_ALL:
            terms = rules.all_to_all(nodes, gaps, distance, coded)
        else:
            terms = rules.all_gather(nodes, -(-self.load // runs), distance, coded)
        return Schedule(collective, medium, held, terms)

    def lower_bound(self, collective: str) -> Fraction:
        """Return a load that no scheme can beat. For a cyclic all-to-all, on that placement."""
        nodes, load = self.medium.nodes, self.load
        heard = (4 if self.medium.rows > 1 else 2) * self.medium.distance
        if self._check_collective(collective) == ALL_GATHER:
            return Fraction(nodes - load, heard)
        # s adjacent nodes need s values of each file that none of them holds, from `heard` others.
        if self.placement == "cyclic":
            return Fraction((nodes - load + 1) ** 2 // 4, heard)
        peak = nodes / (2 * load)
        return Fraction(max(s * (nodes - s * load) for s in (int(peak), math.ceil(peak))), heard)

    def _check_collective(self, collective: str) -> str:
        name = find_collective(collective)
        if name == ALL_TO_ALL and self.medium.rows > 1:
            raise InputError("a torus has a coded all-gather only; all-to-all needs a ring")
        _within(f"for {name}, the number of nodes", self.medium.nodes, 1, MAX_NODES[name])
        return name


def find_collective(collective: str) -> str:
    """Return a collective's name, however it was spelled."""
    with contextlib.suppress(InputError):
        if (name := collectives.find_collective(collective).name) in MAX_NODES:
            return name
    raise InputError(f"the collective must be all-gather or all-to-all, not {collective!r}")


def schedule(
    collective: str,
    nodes: int | tuple[int, int],
    load: int = 1,
    distance: int = 1,
    *,
    placement: str = "cyclic",
    coded: bool = True,
) -> Schedule:
    """Return the schedule of "all-gather" or "all-to-all" on a ring, or a (rows, columns) torus.

    Each file is mapped by `load` nodes, and a broadcast reaches `distance` nodes each way.
    """
    return RingLayout.read(nodes, load, distance, placement).schedule(collective, bool(coded))


def lower_bound(
    collective: str,
    nodes: int | tuple[int, int],
    load: int = 1,
    distance: int = 1,
    *,
    placement: str = "cyclic",
) -> Fraction:
    """Return a communication load that no scheme can beat.

    It holds for any placement, except that of a cyclic all-to-all, which holds for that one.
    """
    return RingLayout.read(nodes, load, distance, placement).lower_bound(collective)


def _within(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    allowed = f"a whole number from {least} to {most:,}" if most > least else least
    raise InputError(f"{name} must be {allowed}, not {value!r}")
