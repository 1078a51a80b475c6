"""Measures the simulator and the choice by size on emulated networks, as Markdown tables.

    python benchmarks/simulator.py [SECTION...] [--network NETWORK]

Each network is one job, in which every algorithm has a group of its own. Run it on an idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import allsum
from allsum.network import format_size
from allsum.planning.classical import BUILDERS
from allsum.planning.selector import Selector

KIB, MIB = 1 << 10, 1 << 20
ALGORITHMS = ["trees", *BUILDERS]
UNEVEN = str(Path(__file__).with_name("uneven-cables.json"))
SITES = "sites:2x3@200Mbit/s,uplink=100Mbit/s,uplink-latency=10ms"
LARGE_SIZES = [MIB, 4 * MIB]
ALL_SIZES = [8 << 3 * power for power in range(4)] + [16 * KIB, 64 * KIB, 256 * KIB, MIB]
OTHER_COLLECTIVES = ["all-gather", "reduce-scatter", "broadcast", "reduce", "all-to-all", "gather"]
SAMPLE_S, ROUNDS = 0.06, 5


def group_with(comm: allsum.Communicator, **settings: object) -> allsum.Communicator:
    """Return a group of all ranks that runs as if the job had started with these settings."""
    job = comm._group.job
    job.settings = replace(job.settings, **{"algorithm": None, "reproducible": False} | settings)
    return comm.subgroup(range(comm.size))


def bind(comm: allsum.Communicator, collective: str, size: int, dtype: str = "f4") -> Callable:
    whole = np.zeros(size // np.dtype(dtype).itemsize, dtype)
    if collective in ("all-reduce", "broadcast", "reduce"):
        return partial(getattr(comm, collective.replace("-", "_")), whole)
    parts = whole[: len(whole) - len(whole) % comm.size].reshape(comm.size, -1)
    source = parts[0] if collective.endswith("gather") else parts
    return partial(getattr(comm, collective.replace("-", "_")), source)


def latest(comm: allsum.Communicator, value: float) -> float:
    return float(comm.all_reduce(np.array(value), "max"))


def time_alone(comm: allsum.Communicator, call: Callable) -> float:
    """Time one call from a common start to the last rank's return. The ranks share a clock."""
    comm.barrier()
    before = time.monotonic()
    comm.barrier()
    start = latest(comm, 4 * time.monotonic() - 3 * before + 0.01)
    time.sleep(max(start - time.monotonic(), 0))
    call()
    return latest(comm, time.monotonic()) - start


def time_in_turn(comm: allsum.Communicator, calls: list[Callable]) -> list[float]:
    """Return each call's time when repeated without a pause: the median of interleaved samples."""

    def sample(call: Callable, repeats: int) -> float:
        comm.barrier()
        start = time.monotonic()
        for _ in range(repeats):
            call()
        return latest(comm, (time.monotonic() - start) / repeats)

    for call in calls:
        call()
    once = [sample(call, 2) for call in calls]
    rounds = ROUNDS if min(once) < SAMPLE_S else 1
    samples = [
        [sample(call, int(SAMPLE_S / each) + 1) for call, each in zip(calls, once, strict=True)]
        for _ in range(rounds)
    ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def against_prediction(comm: allsum.Communicator, cases: list[tuple[str, str]]) -> Iterator[list]:
    groups = {name: group_with(comm, algorithm=name) for name in ALGORITHMS}
    bind(comm, "all-to-all", 2 * MIB)()  # TCP's windows open.
    for size in LARGE_SIZES:
        cells = []
        for collective, name in cases:
            call = bind(groups[name], collective, size)
            call()
            emulated = min(time_alone(comm, call) for _ in range(3 if size == MIB else 1))
            if comm.rank == 0:
                predicted = Selector(comm.network, collective).forced(name, size).seconds
                cells.append(f"{emulated * 1e3:.0f} ({predicted / emulated - 1:+.0%})")
        yield [format_size(size), *cells]


def choice(comm: allsum.Communicator) -> Iterator[list]:
    groups = [group_with(comm, algorithm=name) for name in (None, *ALGORITHMS)]
    for size in ALL_SIZES:
        default, *forced = time_in_turn(comm, [bind(each, "all-reduce", size) for each in groups])
        yield [format_size(size), f"{default * 1e3:.3g}", *(f"{t / default:.2f}" for t in forced)]


def reproducible(comm: allsum.Communicator) -> Iterator[list]:
    groups = [group_with(comm, reproducible=mode) for mode in (False, True)]
    cells = []
    for case in REPRODUCIBLE_CASES.values():
        usual, fixed = time_in_turn(comm, [bind(each, *case) for each in groups])
        cells.append(f"{fixed / usual:.2f}")
    yield cells


def long_links(comm: allsum.Communicator) -> Iterator[list]:
    call = bind(comm, "all-reduce", 64 * MIB)
    times = [time_alone(comm, call) for _ in range(3)]
    if comm.rank == 0:
        ideal = 64 * MIB / allsum.plan(comm.network).tree_bound
        times.append(Selector(comm.network, "all-reduce").best(64 * MIB).seconds)
        yield [f"{ideal / seconds:.3f}" for seconds in times]


REPRODUCIBLE_CASES = {
    "All-reduce, 8 B": ("all-reduce", 8),
    "64 KiB": ("all-reduce", 64 * KIB),
    "2 MiB": ("all-reduce", 2 * MIB),
    "2 MiB of float16": ("all-reduce", 2 * MIB, "f2"),
    "Reduce-scatter, 2 MiB": ("reduce-scatter", 2 * MIB),
    "Reduce, 2 MiB": ("reduce", 2 * MIB),
}
# For each section: what its ranks run, its columns, and its networks.
SECTIONS = {
    "algorithms": (
        partial(against_prediction, cases=[("all-reduce", name) for name in ALGORITHMS]),
        ["Size", *ALGORITHMS],
        [
            "ring:8@200Mbit/s",
            "star:7@200Mbit/s",
            "torus:3x3@100Mbit/s,latency=2ms",
            "servers:4x2@200Mbit/s",
            UNEVEN,
            SITES,
        ],
    ),
    "collectives": (
        partial(against_prediction, cases=[(name, "trees") for name in OTHER_COLLECTIVES]),
        ["Size", *OTHER_COLLECTIVES],
        ["ring:8@100Mbit/s", "star:7@200Mbit/s", SITES],
    ),
    "choice": (
        choice,
        ["Size", "Default, ms", *ALGORITHMS],
        ["ring:8@100Mbit/s", "star:4@1Gbit/s", "hypercube:3@100Mbit/s,latency=1ms"],
    ),
    "reproducible": (
        reproducible,
        [*REPRODUCIBLE_CASES],
        ["star:4@200Mbit/s", "complete:4@200Mbit/s", "ring:8@200Mbit/s", "servers:2x4@200Mbit/s"],
    ),
    "long-links": (
        long_links,
        ["First call", "Second", "Third", "Simulated"],
        ["sites:2x3@1Gbit/s,uplink=200Mbit/s,uplink-latency=50ms"],
    ),
}


def serve(section: str) -> None:
    with allsum.init() as comm:
        for cells in SECTIONS[section][0](comm):
            if comm.rank == 0:
                print(json.dumps(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--network", action="append", help="instead of a section's own")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    for section in options.sections or SECTIONS:
        _, columns, networks = SECTIONS[section]
        print(f"\n| Network | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for network in options.network or networks:
            launch = [sys.executable, "-m", "allsum", "run", "--emulate", network]
            command = [*launch, "--", sys.executable, __file__, "--serve", section]
            job = subprocess.run(command, check=True, timeout=600, stdout=subprocess.PIPE)
            label = f"`{Path(network).name if network.endswith('.json') else network}`"
            for line in job.stdout.splitlines():
                print(f"| {label} | {' | '.join(json.loads(line))} |", flush=True)
                label = ""


if __name__ == "__main__":
    main()
