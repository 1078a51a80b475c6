"""The charts that only the benchmarks draw."""

from collections.abc import Mapping, Sequence

from allsum.report.charts import COLOURS, Axis, Scale, draw_axis_labels, draw_rules, draw_title
from allsum.report.svg import FAINT, INK, LETTER_WIDTH, Figure, add, blend

_HEAT = ("#f4f9d4", "#a5dbb7", "#41b0c2", "#2563a8", "#14235e")


def bar_chart(
    values: Mapping[str, Sequence[float]], groups: Sequence[str], y: Axis, title: str
) -> Figure:
    """Draw a bar for each key of `values` in each group, from zero, and a legend."""
    wide, left, top, bottom = 30, 70.0, 52.0, 310.0
    pitch = wide * (len(values) + 0.7)
    right = left + pitch * len(groups)
    figure = Figure.blank(right + 66 + LETTER_WIDTH * max(map(len, values)), bottom + 34, title)
    up = Scale(y, [0.0, *(value for row in values.values() for value in row)], bottom, top)
    draw_title(figure, title, left)
    draw_rules(figure.root, up, left, right)
    draw_axis_labels(figure.root, "", y.label, left, top, bottom)
    centred = add(figure.root, "g", text_anchor="middle")
    for place, group in enumerate(groups):
        add(centred, "text", group, x=left + (place + 0.5) * pitch, y=bottom + 20)
    for index, (label, row) in enumerate(values.items()):
        colour = COLOURS[index % len(COLOURS)]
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
    shade = Scale(axis, span or (v for row in cells for v in row if v is not None), 0, 1)
    texts = texts or [["-" if v is None else f"{v:.3g}" for v in row] for row in values]
    wide = 14 + LETTER_WIDTH * max(len(text) for row in (columns, *texts, ["123"]) for text in row)
    left, top, tall = 44 + LETTER_WIDTH * max(map(len, rows)), 44 if title else 16, 26
    right, bottom = left + wide * len(columns), top + tall * len(rows)
    figure = Figure.blank(max(right, left + 8 * len(title)) + 16, bottom + 50, title or "heat map")
    draw_title(figure, title, left)
    draw_axis_labels(figure.root, column_label, row_label, (left + right) / 2, top, bottom)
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
