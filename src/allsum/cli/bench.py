"""`allsum bench`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from allsum.cli.outputs import check_outputs
from allsum.cli.run import add_cluster_options, read_cluster
from allsum.errors import Error, InputError

if TYPE_CHECKING:
    from allsum.lab.bench import BenchRow, Settings

_LINE = "{:<12} {:>10} {:>10} {:>12} {:>12} {:>6} {:>8}  {}"
_HEADINGS = ("library", "size", "time", "algbw", "busbw", "wrong", "of bound", "")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the `bench` subcommand."""
    parser = commands.add_parser(
        "bench",
        help="time collectives, beside Gloo and MPI",
        description="Time and check collectives on float32. With neither -n nor --emulate, "
        "run as one rank of a job that another launcher started.",
    )
    add_cluster_options(parser)
    parser.add_argument(
        "--collective",
        nargs="+",
        metavar="NAME",
        help="all-reduce (the default), all-gather, reduce-scatter, broadcast, reduce, gather, "
        "scatter, all-to-all, barrier, send, or all",
    )
    parser.add_argument("--sizes", nargs="+", metavar="SIZE", help="such as 8B,64KiB,16MiB")
    parser.add_argument(
        "--against",
        nargs="+",
        metavar="PEER",
        help="gloo, mpi, ring (allsum's plain ring), or shared (allsum on arrays from comm.empty)",
    )
    parser.add_argument("--rounds", type=int, help="samples of each size (default: 7)")
    parser.add_argument(
        "--seconds", type=float, help="stop sampling a size after this long (default: 2)"
    )
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument(
        "--html", metavar="FILE", help="plot the curves in a page that works offline"
    )
    parser.set_defaults(handler=_bench)


def _words(arguments: list[str] | None) -> list[str] | None:
    """Lists may be separated by commas, spaces or both."""
    if arguments is None:
        return None
    words = [word.strip() for argument in arguments for word in argument.split(",")]
    return [word for word in words if word] or [""]


def _read_settings(args: argparse.Namespace) -> "Settings":
    from allsum.lab.bench import COLLECTIVES, Settings
    from allsum.network import parse_size

    collectives, sizes = _words(args.collective), _words(args.sizes)
    try:
        sizes_bytes = [parse_size(size) for size in sizes] if sizes else None
    except InputError as error:
        raise InputError(f"--sizes: {error}") from None
    given: dict[str, Any] = {
        "collectives": COLLECTIVES if collectives == ["all"] else collectives,
        "sizes": sizes_bytes,
        "against": _words(args.against),
        "rounds": args.rounds,
        "seconds": args.seconds,
    }
    return Settings(**{name: value for name, value in given.items() if value is not None})


def _bench(args: argparse.Namespace) -> int:
    from allsum.lab.bench import bench_joined, bench_launched

    settings, cluster = _read_settings(args), read_cluster(args)
    if cluster:  # In another launcher's job, only rank 0's machine needs the folder.
        check_outputs({"--html": args.html}, {"network": args.emulate})
    measured = bench_launched(cluster, settings) if cluster else bench_joined(settings)
    rows = list(measured) if args.json else _print_table(measured)
    if args.json and rows:
        json.dump([dataclasses.asdict(row) for row in rows], sys.stdout, indent=2)
        print()
    if args.html is not None and rows:
        _write_page(args, rows, launched=bool(cluster))
    if wrong := dict.fromkeys(f"{row.library}'s {row.collective}" for row in rows if row.wrong):
        raise Error(f"wrong results from {', '.join(wrong)}")
    return 0


def _write_page(args: argparse.Namespace, rows: list["BenchRow"], launched: bool) -> None:
    from allsum.lab.bench.page import bench_page
    from allsum.network.documents import write_text

    where = "on one machine" if launched else "in a launched job"
    if args.emulate:
        where = f"on emulated links ({args.emulate})"
    write_text(args.html, bench_page(rows, where))


def _print_table(measured: Iterable["BenchRow"]) -> list["BenchRow"]:
    """Print each row as it comes, under a heading for each collective."""
    from allsum.network import format_duration, format_size

    rows: list[BenchRow] = []
    for row in measured:
        if not rows or row.collective != rows[-1].collective:
            bound = f", tree bound {_rate(row.tree_bound)}" if row.tree_bound else ""
            print("\n" * bool(rows) + f"{row.collective} on {row.ranks} ranks{bound}")
            print(_LINE.format(*_HEADINGS).rstrip())
        share = "-" if row.share is None else f"{row.share:.3f}"
        figures = format_size(row.size), format_duration(row.time), _rate(row.algbw)
        line = _LINE.format(row.library, *figures, _rate(row.busbw), row.wrong, share, row.variant)
        print(line.rstrip(), flush=True)
        rows.append(row)
    return rows


def _rate(bytes_per_s: float) -> str:
    if bytes_per_s >= 1e9:
        return f"{bytes_per_s / 1e9:.2f} GB/s"
    return f"{bytes_per_s / 1e6:.2f} MB/s" if bytes_per_s else "-"
