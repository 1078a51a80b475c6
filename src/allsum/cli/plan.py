"""`allsum plan`: the best plan for a collective on a network, and how good it is."""

import argparse
import json
import os
from typing import TYPE_CHECKING

from allsum.cli import network_options, progress
from allsum.cli.outputs import check_outputs
from allsum.errors import InputError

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
    network_options.add_arguments(parser)
    add(
        "--collective",
        default="all-reduce",
        metavar="NAME",
        help="all-reduce (default), all-gather, reduce-scatter, broadcast, reduce, gather, "
        "scatter or all-to-all",
    )
    add("--root", metavar="RANK", help="the root's name or number, if there is one (default: 0)")
    add(
        "--algorithm",
        default="trees",
        metavar="NAME",
        help="trees (default), ring, halving-doubling, double-binary-tree, hierarchical-ring, "
        "2d-torus or 2d-hra",
    )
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
    from allsum.network.documents import write_text

    check_outputs({"-o": args.output, "--html": args.html}, {"network": args.network})
    if args.upgrades is not None and args.upgrades < 0:
        raise InputError(f"--upgrades: the number must be 0 or more, not {args.upgrades}")
    summary = _plan(args)
    print(json.dumps(summary.to_dict(), indent=2) if args.json else summary.to_text(), flush=True)
    if args.html is not None:
        from allsum.report.plan_page import plan_page

        is_file = os.path.isfile(args.network)
        source = os.path.basename(args.network) if is_file else args.network
        write_text(args.html, plan_page(summary, "" if source == "-" else source))
    return 0


def _plan(args: argparse.Namespace) -> "Summary":
    from allsum import network, planning
    from allsum.network.documents import place
    from allsum.planning.outage import without
    from allsum.plans.collectives import find_collective
    from allsum.report.summary import Outage, Summary

    with place("--size"):
        size_bytes = None if args.size is None else network.parse_size(args.size)
    collective = find_collective(args.collective)
    if args.root is not None and not collective.rooted:
        raise InputError(f"--root: {collective.name} has no root")
    intact = network_options.load(args)
    with place("--root"):
        root = intact.rank_of(0 if args.root is None else args.root)
    with place("--without"):
        networks = [without(intact, args.without), intact] if args.without else [intact]
    with progress.watch(args) as (time_limit, callback):
        plan, *others = (
            planning.plan(
                each,
                collective.name,
                root=root,
                algorithm=args.algorithm,
                size=size_bytes,
                time_limit=time_limit and time_limit / len(networks),
                progress=callback,
            )
            for each in networks
        )
    if args.output is not None:
        plan.save(args.output)
    # A search that was cut short should not be followed by more of them.
    hurried = time_limit is not None or not (plan.optimal or size_bytes is not None)
    replans = 0 if hurried and args.upgrades is None else args.upgrades
    outage = Outage(tuple(args.without), others[0]) if others else None
    return Summary.of(plan, size_bytes, outage, replans)
