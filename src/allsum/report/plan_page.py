"""The page of `allsum plan --html`."""

import json
import math
from xml.etree.ElementTree import Element

from allsum.network import format_duration, format_size
from allsum.network.units import counted
from allsum.planning.analysis.compare import Comparison
from allsum.planning.progress import ProgressMonitor
from allsum.plans import Plan
from allsum.report.charts import Series
from allsum.report.curves import size_plots
from allsum.report.document import Document, add_figures, add_table
from allsum.report.drawing import Drawing
from allsum.report.summary import Summary
from allsum.report.svg import add
from allsum.report.tree_data import pack

SIZES = tuple(2**power for power in range(10, 35, 2))
LINKS_LISTED = 200


def plan_page(summary: Summary, source: str = "", monitor: ProgressMonitor | None = None) -> str:
    """Return the page. `source` is what the user called the network.

    The page of a classical algorithm also packs trees, and `monitor` may end that search.
    """
    plan, network = summary.plan, summary.plan.network
    counts = [
        counted(len(things), noun)
        for things, noun in ((network.machines, "machine"), (network.links, "link"))
        if things
    ]
    subtitle = " · ".join(filter(None, [source, *counts, f"algorithm: {plan.algorithm}"]))
    document = Document(summary.title, subtitle, scripted=True)
    facts = add(document.main, "dl", class_="facts")
    for label, value, note in summary.facts():
        fact = add(facts, "div")
        add(fact, "dt", label)
        add(fact, "dd", value, class_="value")
        add(fact, "dd", note, class_="note")
    _add_network(add(document.main, "section", class_="split"), summary)
    if math.isfinite(plan.rate):
        _add_times(document, plan, monitor)
    if network.assumptions:
        note = "The bounds hold only for the network as it was read."
        assumed = add(document.section("Assumed in reading the network", note), "ul")
        for assumption in network.assumptions:
            add(assumed, "li", assumption)
    return document.html()


def _add_network(section: Element, summary: Summary) -> None:
    plan, drawing = summary.plan, Drawing.of(summary.plan)
    left, aside = add(section, "div"), add(section, "aside")
    add(left, "h2", "Load on each link")
    zoom = add(left, "div", class_="controls")
    add(zoom, "button", "+", id="closer", aria_label="Zoom in")
    add(zoom, "button", "\N{MINUS SIGN}", id="farther", aria_label="Zoom out")
    add(
        zoom,
        "p",
        "Point at a link for its figures. Double-click to zoom, drag to move.",
        class_="note",
    )
    data = pack(plan, drawing.line_of_arc)
    holder = add_figures(left, drawing.figure())
    holder.attrib |= {"id": "map", "data-plan": json.dumps(data, separators=(",", ":"))}

    add(aside, "h2", "Paths" if plan.paths else "Trees")
    controls = add(aside, "div", class_="controls")
    add(
        add(controls, "select", id="tree", aria_label="Tree", disabled=""), "option", "All together"
    )
    add(controls, "select", id="phase", aria_label="Phase", hidden="")
    add(controls, "button", "←", id="previous", aria_label="Previous tree")
    add(controls, "button", "→", id="next", aria_label="Next tree")
    if (held := len(data["choices"])) < len(plan.trees):
        add(aside, "p", f"To stay small, the page holds the first {held:,} trees.", class_="note")
    add(aside, "p", id="about", class_="note")
    add(aside, "svg", id="outline")
    if summary.advice.upgrades:
        _add_upgrades(aside, summary)


def _add_upgrades(aside: Element, summary: Summary) -> None:
    add(aside, "h2", "What to upgrade" if summary.has_gains else "What sets the tree bound")
    for remark in summary.remarks():
        add(aside, "p", remark)
    headings = ("limiting link", "bandwidth", "doubling gains" * summary.has_gains)
    add_table(aside, headings, summary.link_rows(LINKS_LISTED))
    if (more := len(summary.advice.upgrades) - LINKS_LISTED) > 0:
        add(aside, "p", f"And {more:,} more, which --json lists.", class_="note")


def _add_times(document: Document, plan: Plan, monitor: ProgressMonitor | None) -> None:
    note = (
        "Simulated for allsum's own executor, not measured. "
        f"The curve of {plan.algorithm} is this very plan at every size."
    )
    ranks, comparison = len(plan.network.ranks), Comparison.around(plan, monitor)
    sizes = SIZES[:: 1 if ranks <= 128 else 2 if ranks <= 512 else 4]
    times = {size: comparison.times(size) for size in sizes}
    if monitor and monitor.stopped:
        note += " The search for trees was ended early, so better ones may exist."
    section = document.section("Time against size", note)
    series = [Series(name, [(s, times[s][name]) for s in sizes]) for name in comparison.names]
    for name, rate in (("tree bound", plan.tree_bound), ("cut bound", plan.cut_bound)):
        series.append(Series(name, [(size, size / rate) for size in sizes], bound=True))
    add_figures(section, *size_plots(series))
    listed = [size for size in SIZES[::2] if size in times]
    rows = ([name, *(format_duration(times[s][name]) for s in listed)] for name in comparison.names)
    add_table(section, ["algorithm", *map(format_size, listed)], rows)
