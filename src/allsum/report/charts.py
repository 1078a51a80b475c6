"""Line plots, bar charts and heat maps."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from allsum.report.svg import FAINT, INK, LETTER_WIDTH, RULE, Figure, add, blend

_COLOURS = ("#2459d6", "#e0701b", "#12967a", "#c93a6e", "#7d55c7", "#2aa5d4", "#94701f", "#6c9a1c")
_HEAT = ("#f4f9d4", "#a5dbb7", "#41b0c2", "#2563a8", "#14235e")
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


class _Scale:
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
    across = _Scale(x, (a for points in shown for a, _ in points), left, right)
    up = _Scale(y, (b for points in shown for _, b in points), height - 50, top)
    _title(figure, title, left)
    _grid(figure.root, across, up)
    for index, (one, points) in enumerate(zip(series, shown, strict=True)):
        alike = sum(other.bound == one.bound for other in series[:index])
        colour = FAINT if one.bound else _COLOURS[alike % len(_COLOURS)]
        dashed = one.bound or alike >= len(_COLOURS)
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


def bar_chart(
    values: Mapping[str, Sequence[float]], groups: Sequence[str], y: Axis, title: str
) -> Figure:
    """Draw a bar for each key of `values` in each group, from zero, and a legend."""
    wide, left, top, bottom = 30, 70.0, 52.0, 310.0
    pitch = wide * (len(values) + 0.7)
    right = left + pitch * len(groups)
    figure = Figure.blank(right + 66 + LETTER_WIDTH * max(map(len, values)), bottom + 34, title)
    up = _Scale(y, [0.0, *(value for row in values.values() for value in row)], bottom, top)
    _title(figure, title, left)
    _rules(figure.root, up, left, right)
    _axis_labels(figure.root, "", y.label, left, top, bottom)
    centred = add(figure.root, "g", text_anchor="middle")
    for place, group in enumerate(groups):
        add(centred, "text", group, x=left + (place + 0.5) * pitch, y=bottom + 20)
    for index, (label, row) in enumerate(values.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        add(figure.root, "rect", x=right + 24, y=top + 20 * index, width=12, height=12, fill=colour)
        add(figure.root, "text", label, x=right + 44, y=top + 20 * index + 10)
        for place, value in enumerate(row):
            x, end = left + place * pitch + (index + 0.35) * wide, up(value)
            add(centred, "rect", x=x + 1, y=end, width=wide - 2, height=bottom - end, fill=colour)
            add(centred, "text", y.write(value), x=x + wide / 2, y=end - 4, font_size=11)
    return figure


def heat_map(
    values: Sequence[Sequence[float | None]],
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    texts: Sequence[Sequence[str]] | None = None,
    log: bool = False,
    span: tuple[float, float] | None = None,
    title: str = "",
    row_label: str = "",
    column_label: str = "",
) -> Figure:
    """Colour a table, darker for more. A cell of None is pink; `texts` replaces the numbers.

    `span` holds the values at the ends of the colour scale, so that panels can share one.
    """
    axis = Axis(log=10 if log else None)
    cells = [[v if v is not None and axis.holds(v) else None for v in row] for row in values]
    shade = _Scale(axis, span or (v for row in cells for v in row if v is not None), 0, 1)
    texts = texts or [["-" if v is None else f"{v:.3g}" for v in row] for row in values]
    wide = 14 + LETTER_WIDTH * max(len(text) for row in (columns, *texts, ["123"]) for text in row)
    left, top, tall = 44 + LETTER_WIDTH * max(map(len, rows)), 44 if title else 16, 26
    right, bottom = left + wide * len(columns), top + tall * len(rows)
    figure = Figure.blank(max(right, left + 8 * len(title)) + 16, bottom + 50, title or "heat map")
    _title(figure, title, left)
    _axis_labels(figure.root, column_label, row_label, (left + right) / 2, top, bottom)
    centred = add(figure.root, "g", text_anchor="middle")
    for j, name in enumerate(columns):
        add(centred, "text", name, x=left + (j + 0.5) * wide, y=bottom + 18, fill=FAINT)
    for i, (name, row, words) in enumerate(zip(rows, cells, texts, strict=True)):
        y = top + i * tall
        add(figure.root, "text", name, x=left - 8, y=y + 17, text_anchor="end", fill=FAINT)
        for j, (value, word) in enumerate(zip(row, words, strict=True)):
            x = left + j * wide
            fill = "#f9d5d3" if value is None else blend(_HEAT, shade(value))
            ink = "#fff" if value is not None and shade(value) > 0.6 else INK
            add(centred, "rect", x=x, y=y, width=wide - 1, height=tall - 1, fill=fill)
            add(centred, "text", word, x=x + wide / 2, y=y + 17, fill=ink)
    return figure


def _title(figure: Figure, title: str, left: float) -> None:
    if title:
        add(figure.root, "text", title, x=left, y=24, font_size=14, font_weight=600)


def _grid(root: Element, across: _Scale, up: _Scale) -> None:
    rules, labels = add(root, "g", stroke=RULE), add(root, "g", fill=FAINT)
    for tick in across.widen_to_ticks((across.end - across.start) / 64):
        x = across(tick)
        add(rules, "line", x1=x, x2=x, y1=up.start, y2=up.end)
        add(labels, "text", across.axis.write(tick), x=x, y=up.start + 18, text_anchor="middle")
    _rules(root, up, across.start, across.end)
    middle = (across.start + across.end) / 2
    _axis_labels(root, across.axis.label, up.axis.label, middle, up.end, up.start)


def _rules(root: Element, up: _Scale, left: float, right: float) -> None:
    """Draw and label the horizontal lines."""
    rules, labels = add(root, "g", stroke=RULE), add(root, "g", fill=FAINT)
    for tick in up.widen_to_ticks((up.start - up.end) / 28):
        y = up(tick)
        add(rules, "line", x1=left, x2=right, y1=y, y2=y)
        add(labels, "text", up.axis.write(tick), x=left - 8, y=y + 4, text_anchor="end")


def _axis_labels(root: Element, x: str, y: str, middle: float, top: float, bottom: float) -> None:
    add(root, "text", x, x=middle, y=bottom + 40, text_anchor="middle")
    turned = f"translate(16 {(top + bottom) / 2:g}) rotate(-90)"
    add(root, "text", y, transform=turned, text_anchor="middle")
