"""Line plots, and the axes that they are drawn on."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from allsum.report.svg import FAINT, LETTER_WIDTH, RULE, Figure, add

COLOURS = ("#2459d6", "#e0701b", "#12967a", "#c93a6e", "#7d55c7", "#2aa5d4", "#94701f", "#6c9a1c")
_DASHES = ("6 4", "2 3", "9 3 2 3")
_MOST_MARKERS = 40
_LARGEST = 1e150  # Leaves room for a tick beyond it.


@dataclass(frozen=True, slots=True)
class Series:
    """One curve of (x, y) points. A `bound` is drawn grey and dashed, with no markers."""

    label: str
    points: Sequence[tuple[float, float]]
    bound: bool = False


@dataclass(frozen=True, slots=True)
class Axis:
    """`log` is the base of a logarithmic scale, and `write` turns a value into its label."""

    label: str = ""
    log: int | None = None
    write: Callable[[float], str] = "{:.4g}".format
    from_zero: bool = False

    def holds(self, value: float) -> bool:
        """Whether the value has a place on this kind of axis."""
        return 1 / _LARGEST < value < _LARGEST if self.log else abs(value) < _LARGEST


class Scale:
    """Maps the values on an axis to the stretch from `start` to `end`."""

    def __init__(self, axis: Axis, values: Iterable[float], start: float, end: float) -> None:
        self.axis, self.start, self.end = axis, start, end
        known = [self._warp(value) for value in values] or [0.0]
        known += [0.0] * (axis.from_zero and not axis.log)
        self._low, self._high = min(known), max(known)
        if math.isclose(self._low, self._high):
            margin = 1 if axis.log else abs(self._low) / 2 or 1
            self._low, self._high = self._low - margin, self._high + margin

    def __call__(self, value: float) -> float:
        share = (self._warp(value) - self._low) / (self._high - self._low)
        return self.start + share * (self.end - self.start)

    def widen_to_ticks(self, most: float) -> list[float]:
        """Return round values that span the data, and stretch the scale to hold them."""
        step = (self._high - self._low) / most
        if self.axis.log:
            step = math.ceil(step)
            low, count = math.floor(self._low + 1e-9), 1
            while low + count * step < self._high - 1e-9:
                count += 1
            ticks = [float(low + index * step) for index in range(count + 1)]
        else:
            unit = 10.0 ** math.floor(math.log10(step))
            step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= step)
            first, last = math.floor(self._low / step + 1e-9), math.ceil(self._high / step - 1e-9)
            ticks = [index * step for index in range(first, last + 1)]
        self._low, self._high = ticks[0], ticks[-1]
        return [self.axis.log**tick for tick in ticks] if self.axis.log else ticks

    def _warp(self, value: float) -> float:
        return math.log(value, self.axis.log) if self.axis.log else value


def line_plot(
    series: Sequence[Series],
    x: Axis,
    y: Axis,
    title: str = "",
    width: int = 548,
    legend: bool = True,
) -> Figure:
    """Plot curves `width` wide, and a legend. Points that an axis cannot hold are left out."""
    shown = [[(a, b) for a, b in one.points if x.holds(a) and y.holds(b)] for one in series]
    left, right, top = 100.0, 100.0 + width, 44.0 if title else 16.0
    height = max(360, int(top) + 20 * len(series) + 20)
    room = 36 + max((len(one.label) for one in series), default=0) * LETTER_WIDTH
    figure = Figure.blank(
        right + 30 + room * legend, height, title or f"{y.label} against {x.label}"
    )
    across = Scale(x, (a for points in shown for a, _ in points), left, right)
    up = Scale(y, (b for points in shown for _, b in points), height - 50, top)
    draw_title(figure, title, left)
    _grid(figure.root, across, up)
    for index, (one, points) in enumerate(zip(series, shown, strict=True)):
        alike = sum(other.bound == one.bound for other in series[:index])
        colour = FAINT if one.bound else COLOURS[alike % len(COLOURS)]
        dashed = one.bound or alike >= len(COLOURS)
        group = add(figure.root, "g", class_="series")
        line = " ".join(f"{across(a):.1f},{up(b):.1f}" for a, b in points)
        row = top + 8 + 20 * index
        stroke = add(group, "g", fill="none", stroke=colour, stroke_width=1.5 if one.bound else 2)
        stroke.set("stroke-dasharray", _DASHES[alike % len(_DASHES)] if dashed else "none")
        add(stroke, "polyline", points=line, stroke_linejoin="round")
        if legend:
            add(stroke, "path", d=f"M{right + 24} {row}h24")
            add(group, "text", one.label, x=right + 56, y=row + 4)
        if len(points) == 1 or not (one.bound or len(points) > _MOST_MARKERS):
            for a, b in points:
                marker = add(group, "circle", cx=across(a), cy=up(b), r=3, fill=colour)
                add(marker, "title", f"{one.label}: {y.write(b)} at {x.write(a)}")
    return figure


def draw_title(figure: Figure, title: str, left: float) -> None:
    if title:
        add(figure.root, "text", title, x=left, y=24, font_size=14, font_weight=600)


def _grid(root: Element, across: Scale, up: Scale) -> None:
    rules, labels = add(root, "g", stroke=RULE), add(root, "g", fill=FAINT)
    for tick in across.widen_to_ticks((across.end - across.start) / 64):
        x = across(tick)
        add(rules, "line", x1=x, x2=x, y1=up.start, y2=up.end)
        add(labels, "text", across.axis.write(tick), x=x, y=up.start + 18, text_anchor="middle")
    draw_rules(root, up, across.start, across.end)
    middle = (across.start + across.end) / 2
    draw_axis_labels(root, across.axis.label, up.axis.label, middle, up.end, up.start)


def draw_rules(root: Element, up: Scale, left: float, right: float) -> None:
    """Draw and label the horizontal lines."""
    rules, labels = add(root, "g", stroke=RULE), add(root, "g", fill=FAINT)
    for tick in up.widen_to_ticks((up.start - up.end) / 28):
        y = up(tick)
        add(rules, "line", x1=left, x2=right, y1=y, y2=y)
        add(labels, "text", up.axis.write(tick), x=left - 8, y=y + 4, text_anchor="end")


def draw_axis_labels(
    root: Element, x: str, y: str, middle: float, top: float, bottom: float
) -> None:
    add(root, "text", x, x=middle, y=bottom + 40, text_anchor="middle")
    turned = f"translate(16 {(top + bottom) / 2:g}) rotate(-90)"
    add(root, "text", y, transform=turned, text_anchor="middle")
