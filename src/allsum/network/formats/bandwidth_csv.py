"""Measured bandwidths: a square matrix in which a row sends to a column, or a row for each pair."""

import itertools
import re
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from allsum.errors import InputError
from allsum.network.documents import place, show, suggest
from allsum.network.draft import Draft
from allsum.network.formats import spreadsheet
from allsum.network.formats.spreadsheet import Row
from allsum.network.formats.text import rate_unit_in, time_unit_in
from allsum.network.model import check_size, reachable
from allsum.network.units import format_bandwidth, parse_duration

_MAX_TITLE_ROWS = 20
_SOURCES = {"src", "source", "from", "sender", "client", "origin"}
_TARGETS = {"dst", "dest", "destination", "target", "to", "receiver", "server"}
_SPEEDS = {"bandwidth", "bw", "throughput", "speed", "rate", "bitrate", "capacity", "goodput"}
_PREFERRED = {"received", "recv", "rx", "mean", "avg", "average", "median"}
_NO_LINK = re.compile(
    r"|[-\N{EN DASH}\N{EM DASH}x]+|#?n/?a|nan|none|null|0*[.,]?0+(?: ?[a-z/]+)?", re.I
)
_FIGURE = re.compile(r"[-+]?[.,]?[0-9][0-9.,' ]*+(?:e[-+]?[0-9]+)? ?(?:[kmgt]?i?b[a-z/]*)?", re.I)


class _Figure(NamedTuple):
    line: int
    source: str
    target: str
    speed: str
    unit: str = ""
    latency: str = ""


@dataclass
class _Table:
    """`directed` says whether the layout itself tells a sender from a receiver."""

    names: list[str] = field(default_factory=list)
    figures: list[_Figure] = field(default_factory=list)
    directed: bool = True
    latency_label: str = ""


def recognises(text: str) -> bool:
    """Look for the first row of a table."""
    return _find_start(text) is not None


def read(text: str, draft: Draft) -> None:
    """Make a link of each figure."""
    start = _find_start(text)
    assert start is not None
    separator, index, layout = start
    rows = list(spreadsheet.rows(text, separator))
    title = " ".join(cell for row in rows[:index] for cell in row.cells)
    body = [row for row in rows[index + 1 :] if not row.cells[0].startswith("#")]
    if layout == "pairs":
        table = _pairs(rows[index], body, title, draft)
    elif layout == "bare pairs":
        table = _pairs(Row(0, ["from", "to", "bandwidth"]), [rows[index], *body], title, draft)
    elif layout == "matrix":
        table = _matrix(rows[index], body, title, draft)
    else:
        table = _bare_matrix([rows[index], *body], title)
    _add_links(table, separator, draft)


def _find_start(text: str) -> tuple[str, int, str] | None:
    """Return the separator, the index of the table's first row, and its layout."""
    if "\0" in text:
        return None
    for test in _headed_layout, _bare_layout:
        for separator in spreadsheet.SEPARATORS:
            try:
                rows = list(itertools.islice(spreadsheet.rows(text, separator), _MAX_TITLE_ROWS))
            except InputError:  # Under the wrong separator, a whole row is one huge cell.
                continue
            for index in range(len(rows)):
                if layout := test(rows[index].cells, [row.cells for row in rows[index + 1 :]]):
                    return separator, index, layout
    return None


def _headed_layout(header: list[str], below: list[list[str]]) -> str:
    if len(header) < 2 or not below or max(map(len, below[:2])) < 2:
        return ""
    labels = {cell.casefold() for cell in header if cell}
    firsts = [next(filter(None, row)).casefold() for row in below[:2]]
    values = [cell for row in below[:3] for cell in list(filter(None, row))[1:]]
    figures = [cell for cell in values if _FIGURE.fullmatch(cell)]
    all_figures = all(_FIGURE.fullmatch(cell) and not cell.isdecimal() for cell in labels)
    if len(set(firsts)) == len(firsts) and labels.issuperset(firsts) and not all_figures:
        numbered = header[0].isdecimal() and len(below[0]) == len(header)
        if figures and not numbered and not _is_bare_pair(header):
            return "matrix"
    ends = _column(header, _SOURCES), _column(header, _TARGETS)
    named = None not in ends and ends[0] != ends[1]
    if len(header) > 2 and len(below[0]) >= 2 and not any(map(_FIGURE.fullmatch, header)):
        fits = figures and len(below[0]) == len(header)
        if (named or (fits and _speed_columns(header))) and len(below[0]) >= 3:
            return "pairs"
    return ""


def _bare_layout(first: list[str], below: list[list[str]]) -> str:
    """Tell a table that has no header."""
    rows = [first, *below]
    if (
        len(first) > 1
        and below
        and all(_FIGURE.fullmatch(x) or _NO_LINK.fullmatch(x) for x in first)
    ):
        return "bare matrix" if any(map(_FIGURE.fullmatch, first)) else ""
    return "bare pairs" if _is_bare_pair(first) and all(len(row) == 3 for row in rows) else ""


def _is_bare_pair(row: list[str]) -> bool:
    return len(row) == 3 and all(row) and [*map(bool, map(_FIGURE.fullmatch, row))] == [0, 0, 1]


def _words(label: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", label).lower()))


def _column(header: list[str], words: set[str]) -> int | None:
    return next((i for i, label in enumerate(header) if _words(label) & words), None)


def _speed_columns(header: list[str]) -> list[int]:
    return [
        column
        for column, label in enumerate(header)
        if (
            _words(label) & _SPEEDS
            or re.search(r"b(it|yte)?s?(ps|/s|_per_s)|[mg]bit", label.lower())
        )
        and not _words(label) & {"loss", "error", "unit", "units"}
    ]


def _pairs(header: Row, body: list[Row], title: str, draft: Draft) -> _Table:
    labels, table = header.cells, _Table()
    source, target = _column(labels, _SOURCES), _column(labels, _TARGETS)
    if source is None or target is None or source == target:
        source, target = [i for i, label in enumerate(labels) if label][:2]
        table.directed = False
    with place(f"line {header.line or body[0].line}"):
        speed = _choose_speed(labels, {source, target}, draft)
        unit = rate_unit_in(labels[speed]) or rate_unit_in(title)
    units = _column(labels, {"unit", "units"})
    delay = _column(labels, {"latency", "delay", "rtt", "ping"})
    table.latency_label = "" if delay is None else labels[delay]
    for row in body:
        if row.cells == labels or _is_note(row, draft):
            continue
        if len(row.cells) > len(labels):
            raise InputError(
                f"line {row.line}: {len(row.cells)} cells stand under {len(labels)} headings "
                "(a decimal comma needs quotes, or semicolons between cells)"
            )
        ends = row.cell(source), row.cell(target)
        if not all(ends):
            raise InputError(f"line {row.line}: the row must name both of its ends")
        own_unit = unit if units is None else row.cell(units) or unit
        latency = "" if delay is None else row.cell(delay)
        table.figures.append(_Figure(row.line, *ends, row.cell(speed), own_unit, latency))
    table.names = list(dict.fromkeys(end for x in table.figures for end in (x.source, x.target)))
    return table


def _choose_speed(labels: list[str], ends: set[int], draft: Draft) -> int:
    others = [column for column, label in enumerate(labels) if label and column not in ends]
    named = [column for column in _speed_columns(labels) if column not in ends]
    unclear = [c for c in others if not _words(labels[c]) & {"latency", "delay", "rtt", "ping"}]
    columns = [c for c in named if _words(labels[c]) & _PREFERRED] or named or unclear
    if len(columns) != 1:
        listed = show([labels[column] for column in columns or others])
        raise InputError(f"which of {listed} is the bandwidth? Give one column alone that name")
    if len(named) != 1:
        draft.assume(f"the bandwidth is the column {show(labels[columns[0]])}")
    return columns[0]


def _is_note(row: Row, draft: Draft) -> bool:
    if note := sum(map(bool, row.cells)) == 1:
        draft.assume("rows of a single cell are notes, and are left out", each="row")
    return note


def _matrix(header: Row, body: list[Row], title: str, draft: Draft) -> _Table:
    margin = min(next(i for i, cell in enumerate(row.cells) if cell) for row in body)
    labels = header.cells[margin:]
    senders = {row.cell(margin).casefold() for row in body}
    # The header may lack a corner, as when it was typed with spaces.
    corner = "" if labels[0].casefold() in senders else labels.pop(0)
    names = {label.casefold(): label for label in labels}
    with place(f"line {header.line}"):
        if len(names) < len(labels) or "" in names:
            raise InputError("each column needs a name of its own")
        unit = rate_unit_in(corner) or rate_unit_in(title)
    table, seen = _Table(labels), set()
    for row in body:
        name, cells = names.get(row.cell(margin).casefold()), row.cells[margin + 1 :]
        if name is None and _is_note(row, draft):
            continue
        with place(f"line {row.line}"):
            if name is None:
                label = row.cell(margin)
                raise InputError(f"no column is named {show(label)}{suggest(label, labels)}")
            if name in seen:
                raise InputError(f"{show(name)} has two rows")
            seen.add(name)
            table.figures += _row_of_matrix(row.line, name, cells, labels, unit)
    if missing := [label for label in labels if label not in seen]:
        raise InputError(f"{show(missing[0])} has no row; was the file cut off?")
    return table


def _bare_matrix(body: list[Row], title: str) -> _Table:
    table = _Table([str(number) for number in range(len(body))])
    if max(len(row.cells) for row in body) < len(body) - 1:
        raise InputError("a table of numbers must be square, or start with 'from,to,bandwidth'")
    for name, row in zip(table.names, body, strict=True):
        with place(f"line {row.line}"):
            unit = rate_unit_in(title)
            table.figures += _row_of_matrix(row.line, name, row.cells, table.names, unit)
    return table


def _row_of_matrix(
    line: int, name: str, cells: list[str], labels: list[str], unit: str
) -> list[_Figure]:
    if len(cells) > len(labels):
        raise InputError(
            f"the row has {len(cells)} figures, but the matrix is {len(labels)} wide "
            "(a decimal comma needs quotes, or semicolons between cells)"
        )
    pairs = itertools.zip_longest(labels, cells, fillvalue="")
    return [_Figure(line, name, label, cell, unit) for label, cell in pairs]


def _measure(
    table: _Table, separator: str, draft: Draft
) -> dict[tuple[str, str], tuple[float, float]]:
    """Return the speed and the latency of each pair that has a figure."""
    figures = [x for x in table.figures if x.source != x.target and not _NO_LINK.fullmatch(x.speed)]
    check_size(len(table.names), len(figures))
    cells = [cell for figure in figures for cell in (figure.speed, figure.latency)]
    mark = spreadsheet.decimal_mark(cells, separator)
    if any("," in cell for cell in cells) and mark:
        draft.assume(f"a comma in a number {'is its decimal mark' if mark == ',' else 'groups'}")
    found: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for figure in figures:
        with place(f"line {figure.line}"):
            speed = draft.speed(spreadsheet.plain_number(figure.speed, mark), figure.unit)
            latency = _latency(spreadsheet.plain_number(figure.latency, mark), table, draft)
        found.setdefault((figure.source, figure.target), []).append((speed, latency))
    medians = {}
    for pair, repeats in found.items():
        if len(repeats) > 1:
            draft.assume("a pair with several rows has their median", each="pair")
        speed, latency = map(statistics.median, zip(*repeats, strict=True))
        medians[pair] = speed, latency
    return medians


def _latency(cell: str, table: _Table, draft: Draft) -> float:
    if _NO_LINK.fullmatch(cell):
        return 0.0
    if cell[-1].isdecimal():
        if not (unit := time_unit_in(table.latency_label)):
            draft.assume("latencies with no unit are ignored", each="row")
            return 0.0
        cell = f"{cell} {unit}"
    if _words(table.latency_label) & {"rtt", "ping"}:
        draft.assume("latency is half of the round trip")
        return parse_duration(cell) / 2
    return parse_duration(cell)


def _add_links(table: _Table, separator: str, draft: Draft) -> None:
    pairs = _measure(table, separator, draft)
    ranks = {name: draft.rank(name) for name in table.names}
    if _is_one_sided(table, [(ranks[source], ranks[target]) for source, target in pairs]):
        draft.assume("no pair is listed both ways, so each figure holds in both directions")
        pairs |= {(target, source): figure for (source, target), figure in pairs.items()}
    if missing := len(ranks) * (len(ranks) - 1) - len(pairs):
        draft.assume(f"a direction with no figure, or with 0, has no link ({missing:,} of them)")
    senders, receivers, limit = dict(ranks), dict(ranks), draft.options.host_limit
    if limit is None:
        draft.assume(
            "all pairs reach their figures at once, which overstates the rate if a host's pairs "
            "share its port; --host-limit caps each host"
        )
    else:
        draft.assume(f"a host sends {format_bandwidth(limit)} at most, and receives as much")
        for name, rank in ranks.items():
            senders[name], receivers[name] = draft.switch(f"{name}/out"), draft.switch(f"{name}/in")
            draft.link(rank, senders[name], limit, duplex=False)
            draft.link(receivers[name], rank, limit, duplex=False)
    for (source, target), (speed, latency) in pairs.items():
        draft.link(senders[source], receivers[target], speed, latency, duplex=False)


def _is_one_sided(table: _Table, arcs: list[tuple[int, int]]) -> bool:
    """Say whether this is a triangle or a list of cables, and not a network of one-way links."""
    back = [(target, source) for source, target in arcs]
    if not arcs or not set(arcs).isdisjoint(back):
        return False
    cyclic = all(len(reachable(0, each)) == len(table.names) for each in (arcs, back))
    return not (table.directed and cyclic)
