"""Gives each slice of a program a whole number of equal chunks, losing as little rate as it can."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from allsum.network.graph import Floats, Ints
from allsum.plans.model import Plan
from allsum.plans.program import Program

MAX_CHUNKS = 2048
SMALL_LOSS = 0.005
_MAX_MOVES = 64


@dataclass(frozen=True, eq=False)
class Rounding:
    """The chunks of each slice, and the rate that the links allow with those shares."""

    counts: Ints
    rate: float

    @property
    def chunks(self) -> int:
        """The chunks in the whole buffer."""
        return int(self.counts.sum())


class Rounder:
    """The parts of the buffer get equal numbers of chunks. A group is the slices of one part."""

    def __init__(self, plan: Plan, program: Program) -> None:
        self._rate = plan.rate
        self._shares = program.rates / sum(program.rates.tolist())
        self._seconds = _seconds_per_byte(plan, program)
        self.groups = [np.flatnonzero(program.parts == part) for part in np.unique(program.parts)]

    def choices(self, most_chunks: int) -> Iterator[Rounding]:
        """Yield roundings, the most wanted first.

        That is the one with the plan's own shares, if there is one. Otherwise the chunks of a group
        are a power of two, which most buffers divide by: few that lose little, then the fastest.
        """
        unit = len(self.groups)
        totals = np.arange(unit, max(unit, min(most_chunks, MAX_CHUNKS)) + 1, unit)
        wanted = np.outer(totals, self._shares)
        if (exact := totals[np.abs(wanted - wanted.round()).max(axis=1) < 1e-3]).size:
            yield self.to(int(exact[0]))
        lossy = []
        for power in range(len(totals).bit_length()):
            rounding = self.to(unit << power)
            if rounding.rate >= self._rate * (1 - SMALL_LOSS):
                yield rounding
            else:
                lossy.append(rounding)
        yield from sorted(lossy, key=lambda rounding: -float(f"{rounding.rate:.9g}"))

    def to(self, chunks: int) -> Rounding:
        """Round down, put the remaining chunks where they cost least, then try single moves."""
        wanted = self._shares * chunks
        counts = np.floor(wanted + 1e-3).astype(np.intp)
        busy = counts @ self._seconds
        left = [chunks // len(self.groups) - int(counts[group].sum()) for group in self.groups]
        for turn in range(max(left)):
            for group in (g for g, count in zip(self.groups, left, strict=True) if count > turn):
                group = group[np.argsort(counts[group] - wanted[group], kind="stable")]
                best = group[_congestion(busy + self._seconds[group]).argmin()]
                counts[best] += 1
                busy += self._seconds[best]
        for _ in range(_MAX_MOVES if any(left) and busy.any() else 0):
            if not self._move_chunk(counts):
                break
        slowest = float((counts @ self._seconds).max(initial=0))
        return Rounding(counts, chunks / slowest if slowest else math.inf)

    def _move_chunk(self, counts: Ints) -> bool:
        """Move one chunk off the busiest link, if that lowers the congestion."""
        busy = counts @ self._seconds
        givers = np.flatnonzero(counts * self._seconds[:, busy.argmax()])
        for giver in givers[np.argsort(_congestion(busy - self._seconds[givers]))[:8]]:
            group = next(group for group in self.groups if giver in group)
            congestion = _congestion(busy - self._seconds[giver] + self._seconds[group])
            if congestion.min() < _congestion(busy[None])[0] * (1 - 1e-9):
                counts[giver] -= 1
                counts[group[congestion.argmin()]] += 1
                return True
        return False


def _congestion(busy: Floats) -> Floats:
    """For each row, the longest time on a link. The mean square settles ties."""
    congestion: Floats = busy.max(axis=1, initial=0) + 1e-3 * np.linalg.norm(busy, axis=1)
    return congestion


def _seconds_per_byte(plan: Plan, program: Program) -> Floats:
    """Return how long each arc is busy for one byte of each slice."""
    capacity, routes = plan.graph.capacity, plan.route_arrays
    arcs = np.split(routes.arcs, routes.offsets[1:-1])
    crossings = np.zeros((len(program.rates), len(capacity)))
    for first, stop, route, *_ in program.runs.tolist():
        np.add.at(crossings[first:stop].T, arcs[route], 1)
    return (crossings / capacity)[:, crossings.any(axis=0)]
