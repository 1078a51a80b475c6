"""A network as a picture, bare or with the load that a plan puts on each link."""

import math
from collections.abc import Collection
from xml.etree.ElementTree import Element

import numpy as np

from allsum.network import Network, format_bandwidth
from allsum.network.graph import Floats, Graph
from allsum.network.units import counted
from allsum.planning.analysis.upgrade import limiting_links
from allsum.plans import Plan
from allsum.plans.traffic import arc_loads
from allsum.report.placement import nearest_gaps, neighbours_of, place
from allsum.report.summary import describe_gap, title_of
from allsum.report.svg import FAINT, INK, LETTER_WIDTH, Figure, add, blend

MOST_LINKS = 10_000
WIDTH, HEIGHT = 580.0, 560.0

_LOADS = ("#d3d9e3", "#8fc1e3", "#3b82d6", "#173b8f")
_LIMIT = "#ffab66"
_MARGIN = 40.0
_SIDE = 110.0  # Room for a name beside the outermost vertex.
_SMALLEST_TEXT = 7.0
_LONGEST_LABEL = 20


def draw_network(network: Network) -> Figure:
    """Draw a network. A wider line is a faster link."""
    title = f"{counted(len(network.ranks), 'rank')}, {counted(len(network.links), 'link')}"
    return Drawing(network, Graph.of(network)).figure(title)


def draw_plan(plan: Plan) -> Figure:
    """Draw a plan's network with each link's load, and mark the limiting links."""
    title = f"{title_of(plan)}: {format_bandwidth(plan.rate)}, {describe_gap(plan)}"
    return Drawing.of(plan).figure(title)


class Drawing:
    """One line stands for both directions between two vertices, and shows the fuller one.

    `line_of_arc` holds each arc's place among the lines, or -1 if there are too many to draw it.
    """

    def __init__(
        self,
        network: Network,
        graph: Graph,
        loads: Floats | None = None,
        limiting: Collection[tuple[int, int]] = (),
    ) -> None:
        self._graph, self._loads = graph, loads
        self._names = [network.names[node] for node in graph.nodes]
        self._letters = max(len(_clip(self._label(host))) for host in range(graph.host_count))
        self._placement = place(graph, WIDTH, HEIGHT, (self._letters + 1) * LETTER_WIDTH)
        self._lattice = self._placement.rows and graph.size == graph.host_count
        self._radius = min(9.0, max(0.6, self._placement.spacing * 0.17))
        self._limiting = np.array([arc in limiting for arc in network.arcs], dtype=bool)
        self._use = np.zeros(len(graph.capacity)) if loads is None else loads / graph.capacity
        lines: dict[frozenset[int], list[int]] = {}
        for arc in np.lexsort((-self._use.round(6), ~self._limiting)).tolist():
            lines.setdefault(frozenset((graph.tails[arc], graph.heads[arc])), []).append(arc)
        self._left_out = max(0, len(lines) - MOST_LINKS)
        self._lines = list(lines.values())[:MOST_LINKS][::-1]  # What matters most lies on top.
        self.line_of_arc = np.full(len(graph.capacity), -1)
        for index, arcs in enumerate(self._lines):
            self.line_of_arc[arcs] = index

    @classmethod
    def of(cls, plan: Plan) -> "Drawing":
        """Prepare the picture of a plan."""
        limiting = {arc for link in limiting_links(plan) for arc in link.arcs}
        return cls(plan.network, plan.graph, arc_loads(plan), limiting)

    def figure(self, title: str = "") -> Figure:
        """Return the picture and its key."""
        width, height = self._placement.size
        turned = not np.isnan(self._placement.turns).all()
        margin = _MARGIN + turned * min(_SIDE, self._letters * LETTER_WIDTH)
        top = (_MARGIN if self._placement.rows else margin) + 30 * bool(title)
        bottom = top + height + margin
        figure = Figure.blank(width + 2 * _SIDE, bottom + 30, title or "the network")
        if title:
            add(figure.root, "text", title, x=16, y=24, font_size=14, font_weight=600)
        window = add(figure.root, "svg", width=figure.width, height=bottom, class_="window")
        view = add(add(window, "g", class_="view"), "g", transform=f"translate({_SIDE} {top})")
        self._draw_lines(view)
        self._draw_vertices(view)
        self._draw_labels(view)
        self._draw_key(add(figure.root, "g", transform=f"translate(16 {bottom + 14:.0f})"))
        return figure

    def _draw_lines(self, view: Element) -> None:
        graph, crowd = self._graph, len(self._lines) / self._graph.size
        halos = add(view, "g", class_="limits", fill="none", stroke=_LIMIT, stroke_linecap="round")
        group = add(view, "g", class_="links", fill="none", opacity=0.6 if crowd > 8 else None)
        widest = min(4.5, max(0.7, self._radius * 0.7)) / max(1.0, crowd / 2) ** 0.8
        rare = self._limiting.sum() <= max(64, min(400, len(self._limiting) / 10))
        for arcs in self._lines:
            shape = self._shape(*sorted((graph.tails[arcs[0]], graph.heads[arcs[0]])))
            width = widest * (0.3 + 0.7 * graph.capacity[arcs].max() / graph.capacity.max())
            colour = FAINT if self._loads is None else blend(_LOADS, self._use[arcs].max())
            line = add(group, "path", d=shape, stroke=colour, stroke_width=width)
            add(line, "title", "\n".join(map(self._describe, sorted(arcs))))
            if len(arcs) == 1:
                line.set("stroke-dasharray", f"{3 * widest:.1f} {widest:.1f}")
            if self._limiting[arcs].any():
                add(halos, "path", d=shape, stroke_width=width + (6 if rare else 1.1 * widest))

    def _describe(self, arc: int) -> str:
        graph = self._graph
        ends = f"{self._names[graph.tails[arc]]} → {self._names[graph.heads[arc]]}"
        use = "" if self._loads is None else f"{self._use[arc]:.0%} of "
        return f"{ends}: {use}{format_bandwidth(graph.capacity[arc])}"

    def _shape(self, a: int, b: int) -> str:
        placement = self._placement
        start, end = placement.points[a], placement.points[b]
        length, step = math.dist(start, end), placement.spacing

        def at(point: Floats) -> str:
            return f"{point[0]:.1f} {point[1]:.1f}"

        lattice = self._lattice
        in_line = abs(start[1] - end[1]) < 1e-6 or (lattice and abs(start[0] - end[0]) < 1e-6)
        if not (placement.rows and in_line and length > 1.5 * step):
            return f"M{at(start)}L{at(end)}"
        way = (end - start) / length
        if lattice and length > np.ptp(placement.points @ way) - 1e-6:
            stub = way * min(step * 0.6, 30)
            return f"M{at(start)}L{at(start - stub)}M{at(end)}L{at(end + stub)}"
        sideways = np.array([-abs(way[1]), -abs(way[0])]) * min(0.2 * length, 70)
        return f"M{at(start)}Q{at((start + end) / 2 + sideways)} {at(end)}"

    def _draw_vertices(self, view: Element) -> None:
        graph, radius = self._graph, self._radius
        group = add(view, "g", class_="nodes", fill=INK, stroke="#fff", stroke_width=radius / 5)
        room = nearest_gaps(self._placement.points)
        for vertex, (x, y) in enumerate(self._placement.points.tolist()):
            if vertex < graph.host_count:
                mark = add(group, "circle", cx=x, cy=y, r=radius)
            else:
                side = max(2 * radius, min(14.0, 0.6 * room[vertex]))
                box = {"x": x - side / 2, "y": y - side / 2, "width": side, "height": side}
                mark = add(group, "rect", fill="#fff", stroke=INK, stroke_width=side / 8, **box)
            add(mark, "title", self._label(vertex))

    def _draw_labels(self, view: Element) -> None:
        """Names too small to read are hidden, until the page zooms in on them."""
        placement, graph = self._placement, self._graph
        labels = [_clip(self._label(vertex)) for vertex in range(graph.size)]
        letters, gaps = self._letters, nearest_gaps(placement.points)
        level = np.isnan(placement.turns[0])
        room = (7 if self._lattice else 12) / (letters * LETTER_WIDTH) if level else 0.85
        size = min(12.0, placement.spacing * room, _SIDE * 1.25 / letters)
        size = max(size, 9.0 * (graph.size <= 48))
        style = {"stroke": "#fff", "stroke_width": size / 4, "paint_order": "stroke"}
        shown = "visible" if size >= _SMALLEST_TEXT else "hidden"
        group = add(view, "g", class_="names", font_size=size, visibility=shown, **style)
        group.attrib |= {"text-anchor": "middle", "pointer-events": "none"}
        for vertex, neighbours in enumerate(neighbours_of(graph)):
            label, (x, y), turn = labels[vertex], placement.points[vertex], placement.turns[vertex]
            if np.isnan(turn):
                way = _widest_gap(placement.points[list(neighbours)] - (x, y))
                if placement.rows:
                    way = math.pi / (4 if self._lattice else 2)
                    way *= 1 if vertex < graph.host_count else -0.5
                fitting = 1.5 * gaps[vertex] / len(label)
                own = fitting if vertex >= graph.host_count and fitting < size else None
                reach = self._radius + size
                x += math.cos(way) * (reach + (own or size) * 0.26 * len(label))
                y += math.sin(way) * reach + size / 3
                add(group, "text", label, x=x, y=y, font_size=own)
                continue
            side = -1 if 90 < turn < 270 else 1  # On the left, text would be upside down.
            motion = f"translate({x:.1f} {y:.1f})rotate({turn - 90 + 90 * side:.0f})"
            offset = {"x": side * (self._radius + size / 2), "y": size / 3}
            anchor = "start" if side > 0 else "end"
            add(group, "text", label, transform=motion, text_anchor=anchor, **offset)

    def _label(self, vertex: int) -> str:
        ranks = len(self._graph.members[vertex]) if vertex < self._graph.host_count else 1
        return self._names[vertex] + f" \N{MULTIPLICATION SIGN}{ranks}" * (ranks > 1)

    def _draw_key(self, key: Element) -> None:
        key.set("fill", FAINT)
        graph, x = self._graph, 0.0
        if self._loads is not None and self._lines:
            add(key, "text", "idle")
            for step in range(8):
                fill = blend(_LOADS, step / 7)
                add(key, "rect", x=26 + 8 * step, y=-8, width=8, height=8, fill=fill)
            add(key, "text", "full", x=96)
            add(key, "rect", x=134, y=-8, width=22, height=8, rx=4, fill=_LIMIT)
            add(key, "text", "limiting", x=162)
            x = 226
        notes = ["□ switch"] * (graph.size > graph.host_count)
        if self._lines:
            speeds = sorted({graph.capacity.min(), graph.capacity.max()})
            notes.append(" to ".join(format_bandwidth(float(f"{8 * s:.4g}") / 8) for s in speeds))
        notes += ["dashed: one way"] * any(len(arcs) == 1 for arcs in self._lines)
        notes += [f"{self._left_out:,} emptier links not drawn"] * (self._left_out > 0)
        add(key, "text", "  ·  ".join(notes), x=x)


def _widest_gap(offsets: Floats) -> float:
    """Return the direction that lies farthest from those of a vertex's links."""
    angles = np.sort(np.arctan2(offsets[:, 1], offsets[:, 0])) if len(offsets) else np.zeros(1)
    gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
    return float(angles[gaps.argmax()] + gaps.max() / 2)


def _clip(label: str) -> str:
    """Names tend to differ at their ends, so the middle goes."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
