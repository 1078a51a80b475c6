"""`allsum plan`: the best plan for a collective on a network, and how good it is."""

import argparse
import json
import math
import os
from typing import TYPE_CHECKING, Any

from allsum.cli import network_options
from allsum.errors import InputError

if TYPE_CHECKING:
    from allsum.plans import Plan

LINKS_SHOWN = 6


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand."""
    parser = commands.add_parser(
        "plan",
        help="plan a collective on a network",
        description="Find the fastest packing of trees for a collective, and prove its bounds.",
    )
    add = parser.add_argument
    network_options.add_arguments(parser)
    add(
        "--collective",
        default="all-reduce",
        metavar="NAME",
        help="all-reduce (default), all-gather, reduce-scatter, broadcast, reduce, gather, "
        "scatter or all-to-all",
    )
    add("--root", metavar="RANK", help="the root's name or number, if there is one (default: 0)")
    add("--algorithm", default="trees", metavar="NAME", help="trees (default) or ring")
    add("--size", help="estimate the time for a buffer of this size, such as 64MiB")
    add("--json", action="store_true", help="print JSON, in bytes per second and seconds")
    add("-o", "--output", metavar="PLAN", help="save the plan in this file")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    """Plan, save and report."""
    from allsum import network, planning
    from allsum.network.documents import place
    from allsum.plans.collectives import find_collective

    with place("--size"):
        size_bytes = None if args.size is None else network.parse_size(args.size)
    collective = find_collective(args.collective)
    if args.root is not None and not collective.rooted:
        raise InputError(f"--root: {collective.name} has no root")
    loaded = network_options.load(args)
    with place("--root"):
        root = loaded.rank_of(0 if args.root is None else args.root)
    if args.output is not None and _same_file(args.output, args.network):
        raise InputError(f"-o: {args.output!r} is the network's own file; choose another name")
    plan = planning.plan(loaded, collective.name, root=root, algorithm=args.algorithm)
    if args.output is not None:
        plan.save(args.output)
    ring_rate = None
    if plan.algorithm != "ring" and not collective.personal:
        ring_rate = planning.ring_rate(loaded, collective.name, root)
    if args.json:
        print(json.dumps(_summary(plan, ring_rate, size_bytes), indent=2))
    else:
        print(_report(plan, ring_rate, size_bytes))
    return 0


def _same_file(first: str, second: str) -> bool:
    return os.path.isfile(first) and os.path.isfile(second) and os.path.samefile(first, second)


def _summary(plan: "Plan", ring_rate: float | None, size_bytes: int | None) -> dict[str, Any]:
    from allsum.plans import depth, estimate_time
    from allsum.plans.model import finite_or_none

    names, arcs = plan.network.names, plan.network.arcs
    summary = {
        "collective": plan.collective,
        "algorithm": plan.algorithm,
        "ranks": len(plan.network.ranks),
        "root": None if plan.root is None else names[plan.root],
        "rate": finite_or_none(plan.rate),
        "tree_bound": finite_or_none(plan.tree_bound),
        "cut_bound": finite_or_none(plan.cut_bound),
        "optimal": plan.optimal,
        "ring_rate": None if ring_rate is None else finite_or_none(ring_rate),
        "trees": len(plan.trees) + len(plan.paths),
        "depth": depth(plan),
        "bottleneck": [
            {"from": names[a], "to": names[b], "bandwidth": sum(x.bandwidth for x in arcs[a, b])}
            for a, b in plan.bottleneck
        ],
    }
    if size_bytes is not None:
        summary |= {"size": size_bytes, "time": estimate_time(plan, size_bytes)}
    return summary


def _report(plan: "Plan", ring_rate: float | None, size_bytes: int | None) -> str:
    from allsum.network import format_bandwidth, format_duration, format_size
    from allsum.plans import depth, estimate_time

    network = plan.network
    title = f"{plan.collective} on {_count(len(network.ranks), 'rank')}"
    if plan.root is not None:
        title += f", root {network.ranks[plan.root]}"
    if math.isinf(plan.rate):
        return f"{title}\n  No link limits the rate: all ranks are on one machine."
    parts = _count(len(plan.trees), "tree") if plan.trees else _count(len(plan.paths), "path")
    rows = [
        ("rate", format_bandwidth(plan.rate), describe_gap(plan)),
        ("tree bound", format_bandwidth(plan.tree_bound), "no packing of trees is faster"),
        ("cut bound", format_bandwidth(plan.cut_bound), "no scheme at all is faster"),
    ]
    if ring_rate is not None:
        gain = f"this plan is {plan.rate / ring_rate:.2f}x as fast"
        rows.append(("best ring", format_bandwidth(ring_rate), gain))
    rows.append(("plan", parts, f"at most {_count(depth(plan), 'hop')} from input to result"))
    if size_bytes is not None:
        seconds = format_duration(estimate_time(plan, size_bytes))
        rows.append(("time", seconds, f"estimated, for {format_size(size_bytes)}"))
    width = max(len(value) for _, value, _ in rows)
    lines = [f"  {label:<11} {value:<{width}}  {note}" for label, value, note in rows]
    return "\n".join([title, *lines, *_limiting_links(plan)])


def describe_gap(plan: "Plan") -> str:
    """Say how near the plan is to the best possible."""
    from allsum.plans.model import OPTIMAL_GAP

    if math.isinf(plan.rate):
        return "all ranks are on one machine"
    if plan.rate >= plan.cut_bound * (1 - OPTIMAL_GAP):
        return "optimal among all schemes"
    if plan.optimal:
        return "optimal among packings of trees"
    if math.isinf(plan.tree_bound):
        return "the certificate proves no bound"
    return f"{100 * (1 - plan.rate / plan.tree_bound):.3g}% below the tree bound"


def _limiting_links(plan: "Plan") -> list[str]:
    from allsum.network import format_bandwidth

    names, arcs = plan.network.names, plan.network.arcs
    speeds = {arc: sum(link.bandwidth for link in arcs[arc]) for arc in plan.bottleneck}
    lines = []
    for (a, b), speed in sorted(speeds.items(), key=lambda item: item[1]):
        both_ways = speeds.get((b, a)) == speed
        if a < b or not both_ways:
            arrow = "<->" if both_ways else "->"
            lines.append(f"  {names[a]} {arrow} {names[b]}  {format_bandwidth(speed)}")
    if len(lines) > LINKS_SHOWN + 1:
        lines[LINKS_SHOWN:] = [f"  and {len(lines) - LINKS_SHOWN} more (--json lists them)"]
    return ["limiting links" + (" (all of them)" if len(speeds) == len(arcs) else ""), *lines]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
