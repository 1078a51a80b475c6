"""`allsum coded`: what a coded collective sends on a broadcast ring."""

import argparse
import json
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from allsum.errors import InputError

if TYPE_CHECKING:
    from allsum.coded.sweep import SweepCase

_NUMBER = r"\s*(\d{1,9})\s*"


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand."""
    parser = commands.add_parser(
        "coded",
        help="count what a coded collective sends on a broadcast ring",
        description="Count how many values each node broadcasts, with XOR coding and without, "
        "beside the lower bound. A list such as 1-4,8 for --load or --distance makes a sweep.",
    )
    add = parser.add_argument
    add("collective", metavar="COLLECTIVE", help="all-gather or all-to-all")
    add("--nodes", required=True, metavar="N", help="the ring's nodes, or a torus such as 9x9")
    add("--load", metavar="R", help="how many nodes map each file (default: 1)")
    add("--distance", metavar="D", help="how far a broadcast reaches each way (default: 1)")
    add("--placement", default="cyclic", metavar="NAME", help="cyclic (default) or spread")
    add("--sweep", action="store_true", help="try 1, 2, 4, ... for R and D where not given")
    add("--plot", metavar="FILE.svg", help="draw the sweep; implies --sweep")
    add("--json", action="store_true", help="print JSON: an object, or for a sweep a list of them")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    """Count, prove or plot, and report."""
    from allsum.coded import check, sweep
    from allsum.coded.schedules import RingLayout, find_collective

    collective, nodes = find_collective(args.collective), _nodes(args.nodes)
    placement = args.placement.strip().lower()
    if args.plot is not None and not args.plot.lower().endswith(".svg"):
        raise InputError(f"--plot: the drawing is SVG, so name it *.svg, not {args.plot!r}")
    sweeping, least = args.sweep or args.plot is not None, RingLayout.read(nodes, 1, 1, placement)
    most_load, most_distance = least.limits if sweeping else (1, 1)
    loads = _numbers("--load", args.load) or sweep.doublings(most_load)
    distances = _numbers("--distance", args.distance) or sweep.doublings(most_distance)
    layouts = sweep.layouts(nodes, loads, distances, placement)
    cases = [sweep.SweepCase.count(collective, layout) for layout in layouts]
    single = len(cases) == 1 and not sweeping
    if single:
        check(layouts[0].schedule(collective))
    where = f"a ring of {nodes}" if isinstance(nodes, int) else "a {}x{} torus".format(*nodes)
    title = f"{collective} on {where}" + (f", {placement} placement" * isinstance(nodes, int))
    if args.plot is not None:
        sweep.plot(cases, title).save(args.plot)
    if args.json:
        head = {"collective": collective, "nodes": least.medium.nodes, "placement": placement}
        head |= {} if isinstance(nodes, int) else {"torus": nodes}
        rows = [head | _summary(case) for case in cases]
        print(json.dumps(rows[0] if single else rows, indent=2))
    else:
        print(_report(title, cases[0]) if single else _table(title, cases))
    return 0


def _nodes(text: str) -> int | tuple[int, int]:
    found = re.fullmatch(f"{_NUMBER}(?:[xX\N{MULTIPLICATION SIGN}]{_NUMBER})?", text)
    if not found:
        raise InputError(f"--nodes: expected a count such as 12, or a torus as 9x9, not {text!r}")
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def _numbers(option: str, text: str | None) -> list[int]:
    from allsum.coded.sweep import MAX_CASES

    numbers: set[int] = set()
    for part in [] if text is None else text.split(","):
        found = re.fullmatch(rf"{_NUMBER}(?:(?:-|\.\.){_NUMBER})?", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise InputError(f"{option}: expected a whole number or a list as 1-4,8, not {text!r}")
        if len(numbers) + len(span) > MAX_CASES:
            raise InputError(f"{option}: a sweep may have at most {MAX_CASES:,} cases")
        numbers.update(span)
    return sorted(numbers)


def _summary(case: "SweepCase") -> dict[str, Any]:
    return {
        "load": case.load,
        "distance": case.distance,
        "communication_load": float(case.communication_load),
        "lower_bound": float(case.lower_bound),
        "uncoded": float(case.uncoded),
    }


def _show(load: Fraction) -> str:
    return f"{float(load):,.3f}".rstrip("0").rstrip(".")


def _report(title: str, case: "SweepCase") -> str:
    met = "  (met)" * (case.communication_load == case.lower_bound)
    return (
        f"{title}, r = {case.load}, d = {case.distance}\n"
        f"  communication load  {_show(case.communication_load)}\n"
        f"  lower bound         {_show(case.lower_bound)}{met}\n"
        f"  uncoded             {_show(case.uncoded)}  ({case.gain:.2f}x)\n"
        "A load is how many values each node broadcasts. The schedule is proved to decode."
    )


def _table(title: str, cases: Sequence["SweepCase"]) -> str:
    rows = [["r", "d", "communication load", "lower bound", "uncoded", "gain"]]
    for case in cases:
        loads = map(_show, (case.communication_load, case.lower_bound, case.uncoded))
        rows.append([str(case.load), str(case.distance), *loads, f"{case.gain:.2f}x"])
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join([title, *("".join(map(str.rjust, row, widths)) for row in rows)])
