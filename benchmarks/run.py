"""Measures allsum's speed targets and prints them as Markdown tables.

    python benchmarks/run.py [SECTION...] [--against gloo,mpi]

Run it on an idle machine. The exit status is 1 if a result was wrong or a job failed; a missed
target only shows in its table.
"""

import argparse
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from allsum import Error
from allsum.lab.bench import COLLECTIVES, Row, Settings, bench_launched
from allsum.lab.job import Cluster, Emulation
from allsum.network import format_bandwidth, format_duration, format_size, load_network

KIB, MIB = 1 << 10, 1 << 20
UNEVEN = str(Path(__file__).with_name("uneven-6.json"))
TITLES = {"gloo": "Gloo", "mpi": "Open MPI", "mpi-ring": "Open MPI, ring"}

# Network, size, and the least share of the tree bound.
ALL_REDUCE = [
    ("complete:4@100Mbit/s", 16 * MIB, 0.90),
    ("ring:8@100Mbit/s", 16 * MIB, 0.90),
    ("hypercube:3@100Mbit/s", 32 * MIB, 0.85),
    (UNEVEN, 8 * MIB, 0.85),
]
OTHER_NETWORKS = ["complete:4@100Mbit/s", "ring:8@100Mbit/s"]
OTHER_COLLECTIVES = ["all-gather", "reduce-scatter", "broadcast", "all-to-all"]
OTHER_SHARE = 0.85
# The least speed-up of all-reduce over the best MPI, by size.
LOCAL_SPEED_UPS = {8: 0.5, 64 * KIB: 1.3, 16 * MIB: 1.3}

Case = dict[str, Row]


def measure(network: str | None, settings: Settings) -> list[Case]:
    """Return the rows of each collective and size, by library. No network means 2 local ranks."""
    cluster = Cluster(2)
    if network:
        emulation = Emulation(load_network(network))
        cluster = Cluster(len(emulation.network.ranks), emulation)
    cases: dict[tuple[str, int], Case] = {}
    for row in bench_launched(cluster, settings):
        if row.wrong:
            raise Error(f"wrong results: {row}")
        cases.setdefault((row.collective, row.size), {})[row.library] = row
    return list(cases.values())


def libraries(against: Sequence[str]) -> list[str]:
    return ["allsum", *(name for name in TITLES if name.removesuffix("-ring") in against)]


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def heading(*cells: str) -> str:
    titles = [TITLES.get(cell, cell) for cell in cells]
    return line(*titles) + "\n" + "|---" * len(cells) + "|"


def verdict(value: float, target: float | None) -> str:
    if target is None:
        return ""
    return f"{target:.2f}, {'met' if value >= target else '**missed**'}"


def shares_table(
    runs: Sequence[tuple[str, Sequence[str], int, float]], against: Sequence[str]
) -> Iterator[str]:
    names = libraries(against)
    yield heading("Network", "Collective", "Size", "Tree bound", *names, "Target")
    for network, collectives, size, target in runs:
        for case in measure(network, Settings(collectives, [size], against, 3, seconds=1.5)):
            own = case["allsum"]
            yield line(
                f"`{Path(network).name if network == UNEVEN else network}`",
                own.collective,
                format_size(own.size),
                format_bandwidth(own.tree_bound),
                *(f"{case[name].share:.3f}" if name in case else "" for name in names),
                verdict(own.share, target),
            )


def times_table(settings: Settings) -> Iterator[str]:
    names = libraries(settings.against)
    yield heading("Collective", "Size", *names, "Speed-up over MPI", "Target")
    for case in measure(None, settings):
        own = case["allsum"]
        times = [format_duration(case[name].time) if name in case else "" for name in names]
        comparison = ["", ""]
        if mpi := [row.time for name, row in case.items() if name.startswith("mpi")]:
            target = 1.0 if own.size >= 64 * KIB else None
            if own.collective == "all-reduce":
                target = LOCAL_SPEED_UPS.get(own.size, target)
            comparison = [f"{min(mpi) / own.time:.2f}", verdict(min(mpi) / own.time, target)]
        yield line(own.collective, format_size(own.size), *times, *comparison)


def all_reduce(against: Sequence[str]) -> Iterator[str]:
    """All-reduce on emulated networks, as a share of the tree bound"""
    runs = [(network, ["all-reduce"], size, target) for network, size, target in ALL_REDUCE]
    return shares_table(runs, against)


def collectives(against: Sequence[str]) -> Iterator[str]:
    """Other collectives on emulated networks, as a share of the tree bound"""
    runs = [(network, OTHER_COLLECTIVES, 16 * MIB, OTHER_SHARE) for network in OTHER_NETWORKS]
    return shares_table(runs, against)


def local_all_reduce(against: Sequence[str]) -> Iterator[str]:
    """All-reduce on one machine, 2 ranks"""
    return times_table(Settings(["all-reduce"], [8, KIB, 64 * KIB, MIB, 16 * MIB], against, 9))


def local_collectives(against: Sequence[str]) -> Iterator[str]:
    """Other collectives on one machine, 2 ranks"""
    others = [name for name in COLLECTIVES if name != "all-reduce"]
    return times_table(Settings(others, [64 * KIB, MIB, 16 * MIB], against))


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (all_reduce, collectives, local_all_reduce, local_collectives)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--against", default="gloo,mpi", help="peers; empty for none")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    against = [peer for peer in args.against.split(",") if peer]
    print(f"float32, {os.cpu_count()} cores, {platform.machine()}, {platform.system()}")
    for name in args.sections or SECTIONS:
        print(f"\n## {SECTIONS[name].__doc__}\n")
        for text in SECTIONS[name](against):
            print(text, flush=True)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"allsum: {error}")
