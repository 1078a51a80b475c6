"""Coded and uncoded loads beside their bound, over many values of r and d."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from allsum.coded.schedules import RingLayout
from allsum.errors import InputError

if TYPE_CHECKING:
    from allsum.report.svg import Figure

MAX_CASES = 2_500
_MAX_PANELS = 24


@dataclass(frozen=True, slots=True)
class SweepCase:
    """The communication loads of one layout, counted from its schedules' packets."""

    load: int
    distance: int
    communication_load: Fraction
    lower_bound: Fraction
    uncoded: Fraction

    @classmethod
    def count(cls, collective: str, layout: RingLayout) -> "SweepCase":
        coded, uncoded = (layout.schedule(collective, c).communication_load for c in (True, False))
        bound = layout.lower_bound(collective)
        return cls(layout.load, layout.medium.distance, coded, bound, uncoded)

    @property
    def gain(self) -> float:
        """How many times more the uncoded schedule sends."""
        return float(self.uncoded / self.communication_load) if self.communication_load else 1.0


def doublings(most: int) -> list[int]:
    """Return the powers of two up to `most`: a sweep's default values."""
    return [1 << power for power in range(max(most, 1).bit_length())]


def layouts(
    nodes: object, loads: Sequence[int], distances: Sequence[int], placement: str
) -> list[RingLayout]:
    """Return a layout for each load and distance, or refuse the sweep before any work is done."""
    if len(loads) * len(distances) > MAX_CASES:
        raise InputError(
            f"{len(loads):,} loads by {len(distances):,} distances is more than the "
            f"{MAX_CASES:,} cases that a sweep may have"
        )
    return [RingLayout.read(nodes, r, d, placement) for r in loads for d in distances]


def plot(cases: Sequence[SweepCase], title: str) -> "Figure":
    """Draw the three loads against r, in a panel for each d; or against d, if there is one r."""
    from allsum.report.charts import Axis, Series, line_plot
    from allsum.report.svg import panels

    by_load = len({case.load for case in cases}) > 1
    groups: dict[str, list[tuple[int, SweepCase]]] = {}
    for case in cases:
        name = f"d = {case.distance}" if by_load else f"r = {case.load}"
        groups.setdefault(name, []).append((case.load if by_load else case.distance, case))
    if len(groups) > _MAX_PANELS:
        raise InputError(f"a plot has a panel for each distance, and room for {_MAX_PANELS}")
    figures = []
    for name, group in groups.items():
        series = [
            Series("coded", [(x, float(case.communication_load)) for x, case in group]),
            Series("uncoded", [(x, float(case.uncoded)) for x, case in group]),
            Series("lower bound", [(x, float(case.lower_bound)) for x, case in group], bound=True),
        ]
        sparse = group[-1][0] - group[0][0] > 2 * len(group)
        label = "computation load r" if by_load else "broadcast distance d"
        across = Axis(label, log=2 if sparse else None)
        up = Axis("communication load", write="{:,g}".format, from_zero=True)
        figures.append(line_plot(series, across, up, f"{title}, {name}"))
    return panels(figures)
