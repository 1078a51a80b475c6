"""`allsum plan`: the best plan for a collective on a network, and how good it is."""

import argparse
import json
import os
from contextlib import nullcontext
from typing import TYPE_CHECKING

from allsum import planning
from allsum.cli import progress, request
from allsum.cli.outputs import check_outputs
from allsum.errors import InputError
from allsum.network.documents import place, write_text
from allsum.planning.progress import ProgressMonitor

if TYPE_CHECKING:
    from allsum.report.summary import Summary


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand."""
    parser = commands.add_parser(
        "plan",
        help="plan a collective on a network",
        description="Find the fastest packing of trees for a collective, prove its bounds, and "
        "say which links to upgrade.",
    )
    add = parser.add_argument
    request.add_arguments(parser)
    request.add_choice(parser, "--algorithm", planning.ALGORITHMS)
    add("--size", help="plan for a buffer of this size, such as 64MiB, and simulate its time")
    progress.add_arguments(parser)
    add(
        "--without",
        action="append",
        default=[],
        metavar="LINK",
        help="show what a failure costs: a,b is the link between two nodes, a,b#2 one of its "
        "cables, 'a->b' one direction, and a switch's name all its links; may be repeated",
    )
    add(
        "--upgrades",
        type=int,
        metavar="N",
        help="plan up to N more times to find what doubling each limiting link gains "
        "(default: 48 on small networks, down to 0 on large ones)",
    )
    add("--json", action="store_true", help="print JSON, in bytes per second and seconds")
    add("-o", "--output", metavar="PLAN", help="save the plan in this file")
    add("--html", metavar="FILE", help="write a report that opens in a browser, offline")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    """Plan, save and report."""
    check_outputs({"-o": args.output, "--html": args.html}, {"network": args.network})
    if args.upgrades is not None and args.upgrades < 0:
        raise InputError(f"--upgrades: the number must be 0 or more, not {args.upgrades}")
    # Each search gets an equal part of the time limit. A page needs a packing in any case.
    also_packs = args.html is not None and args.algorithm.strip().lower() != "trees"
    searches = 1 + bool(args.without) + also_packs
    summary = _plan(args, searches)
    print(json.dumps(summary.to_dict(), indent=2) if args.json else summary.to_text(), flush=True)
    if args.html is not None:
        with (
            progress.monitoring(args, searches)
            if also_packs
            else nullcontext((None, None)) as limits
        ):
            _write_page(args, summary, ProgressMonitor(*limits))
    return 0


def _write_page(args: argparse.Namespace, summary: "Summary", monitor: ProgressMonitor) -> None:
    from allsum.report.plan_page import plan_page

    source = os.path.basename(args.network) if os.path.isfile(args.network) else args.network
    write_text(args.html, plan_page(summary, "" if source == "-" else source, monitor))


def _plan(args: argparse.Namespace, searches: int) -> "Summary":
    from allsum.planning.analysis.outage import without
    from allsum.report.summary import Outage, Summary

    asked = request.read(args)
    intact, size_bytes = asked.network, asked.size_bytes
    with place("--without"):
        networks = [without(intact, args.without), intact] if args.without else [intact]
    with progress.monitoring(args, searches) as (time_limit, callback):
        plan, *others = (
            planning.plan(
                each,
                asked.collective,
                root=asked.root,
                algorithm=args.algorithm,
                size=size_bytes,
                time_limit=time_limit,
                progress=callback,
            )
            for each in networks
        )
    if args.output is not None:
        plan.save(args.output)
    # A search that was cut short should not be followed by more of them.
    cut_short = time_limit is not None or not (plan.optimal or size_bytes is not None)
    replans = 0 if cut_short and args.upgrades is None else args.upgrades
    outage = Outage(tuple(args.without), others[0]) if others else None
    return Summary.of(plan, size_bytes, outage, replans)
