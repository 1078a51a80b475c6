"""`allsum compare`: every algorithm on one network, ranked by its simulated time."""

import argparse
import json
import math
import sys
from typing import TYPE_CHECKING

from allsum.cli import network_options, progress
from allsum.errors import InputError

if TYPE_CHECKING:
    from allsum.planning.compare import Result


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand."""
    parser = commands.add_parser(
        "compare",
        help="rank the algorithms on a network",
        description="Simulate the classical algorithms and the best packing of trees for one size, "
        "and list them from the fastest to the slowest.",
    )
    add = parser.add_argument
    network_options.add_arguments(parser)
    add("--size", default="64MiB", help="the size of the buffer (default: 64MiB)")
    add(
        "--collective",
        default="all-reduce",
        metavar="NAME",
        help="all-reduce (default), all-gather, reduce-scatter, broadcast or reduce",
    )
    add("--root", metavar="RANK", help="the root's name or number, if there is one (default: 0)")
    progress.add_arguments(parser)
    add("--json", action="store_true", help="print JSON, in bytes per second and seconds")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    """Plan, simulate and report."""
    from allsum.network import format_size, parse_size
    from allsum.network.documents import place
    from allsum.planning.classical import BUILDERS
    from allsum.planning.compare import Contenders
    from allsum.planning.watch import Watch
    from allsum.plans.collectives import find_collective
    from allsum.plans.model import finite_or_none

    with place("--size"):
        size_bytes = parse_size(args.size)
    collective = find_collective(args.collective)
    if args.root is not None and not collective.rooted:
        raise InputError(f"--root: {collective.name} has no root")
    network = network_options.load(args)
    with place("--root"):
        root = network.rank_of(0 if args.root is None else args.root)
    with progress.watch(args) as limits:
        results = Contenders(network, collective.name, root, Watch(*limits)).results(size_bytes)
    if "trees" not in results:
        print(f"allsum: the network is too large to pack {collective.name}", file=sys.stderr)
    if args.json:
        rows = {n: {"rate": finite_or_none(r.rate), "time": r.time} for n, r in results.items()}
        print(json.dumps(rows, indent=2))
        return 0
    ranks = f"{len(network.ranks):,} rank{'s' * (len(network.ranks) > 1)}"
    print(f"{collective.name} of {format_size(size_bytes)} on {ranks}, simulated")
    print(*_table(results), sep="\n")
    if missing := [name for name in BUILDERS if name not in results]:
        print(f"no form for {collective.name}: {', '.join(missing)}")
    return 0


def _table(results: "dict[str, Result]") -> list[str]:
    from allsum.network import format_bandwidth, format_duration

    least = min(result.time for result in results.values())
    rows = [("algorithm", "time", "ratio", "rate")] + [
        (
            name,
            format_duration(time),
            f"{time / least if least else 1:.2f}",
            "unbounded" if math.isinf(rate) else format_bandwidth(rate),
        )
        for name, (_, rate, time) in results.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
