"""The simulator and the choice by size, against runs on emulated networks.

Each network is one job, in which every algorithm has a group of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import allsum
from allsum.network import format_size
from allsum.planning.classical import BUILDERS
from allsum.planning.selector import Selector
from benchmarks.harness.ranks import UNEVEN_CABLES, emulated, on_ranks
from benchmarks.harness.tables import KIB, MIB, Output, RunOptions, heading, line, network_label
from benchmarks.harness.timing import Action, from_common_start, medians, sample, slowest_on

ALGORITHMS = ["trees", *BUILDERS]
OTHER_COLLECTIVES = ["all-gather", "reduce-scatter", "broadcast", "reduce", "all-to-all", "gather"]
SITES = "sites:2x3@200Mbit/s,uplink=100Mbit/s,uplink-latency=10ms"
ALGORITHM_NETWORKS = [
    "star:7@200Mbit/s",
    "servers:4x2@200Mbit/s",
    SITES,
    "ring:8@200Mbit/s",
    UNEVEN_CABLES,
    "torus:3x3@100Mbit/s,latency=2ms",
]
COLLECTIVE_NETWORKS = ["star:7@200Mbit/s", SITES, "ring:8@100Mbit/s"]
CHOICE_NETWORKS = ["ring:8@100Mbit/s", "star:4@1Gbit/s", "hypercube:3@100Mbit/s,latency=1ms"]
CHOICE_SIZES = [8, 64, 512, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB]
REPRODUCIBLE_NETWORKS = ["star:4", "complete:4", "ring:8", "servers:2x4"]
REPRODUCIBLE_CASES = {
    "All-reduce, 8 B": ("all-reduce", 8),
    "64 KiB": ("all-reduce", 64 * KIB),
    "2 MiB": ("all-reduce", 2 * MIB),
    "2 MiB of float16": ("all-reduce", 2 * MIB, "f2"),
    "Reduce-scatter, 2 MiB": ("reduce-scatter", 2 * MIB),
    "Reduce, 2 MiB": ("reduce", 2 * MIB),
}
SAMPLE_S, ROUNDS = 0.06, 5


def group_with(comm: allsum.Communicator, **settings: object) -> allsum.Communicator:
    """Return a group of all ranks that runs as if the job had started with these settings."""
    job = comm._group.job
    job.settings = replace(job.settings, **{"algorithm": None, "reproducible": False} | settings)
    return comm.subgroup(range(comm.size))


def bind(comm: allsum.Communicator, collective: str, size: int, dtype: str = "f4") -> Action:
    whole = np.zeros(size // np.dtype(dtype).itemsize, dtype)
    if collective in ("all-reduce", "broadcast", "reduce"):
        return partial(getattr(comm, collective.replace("-", "_")), whole)
    parts = whole[: len(whole) - len(whole) % comm.size].reshape(comm.size, -1)
    source = parts[0] if collective.endswith("gather") else parts
    return partial(getattr(comm, collective.replace("-", "_")), source)


def back_to_back(comm: allsum.Communicator, calls: Sequence[Action]) -> list[float]:
    """Return each call's median time when it is repeated. Long calls get one sample."""
    slowest = slowest_on(comm)
    for call in calls:
        call()
    rounds = ROUNDS if min(sample(call, slowest, 2) for call in calls) < SAMPLE_S else 1
    return list(medians(dict(enumerate(calls)), rounds, SAMPLE_S, slowest).values())


def accuracy(options: RunOptions) -> Output:
    """The simulator's accuracy

    Emulated milliseconds, and in brackets the error of the simulator's prediction. A call is timed
    alone, from a common instant to the last rank's return. Each figure is the best of three calls
    at 1 MiB, and one call at 4 MiB. No network has more than 9 ranks.

    The simulator can be too optimistic on the torus with latency, most for trees: by 18% to 56%,
    from run to run. The likely cause, not proved, is that delaying the frames of 18 full cables
    keeps two cores nearly busy. Why it is so for broadcast and gather between sites is not known.
    Where ports of different speeds are all full it can be too pessimistic: on "random mixture 3"
    above it predicts 0.90 of the tree bound, and 0.96 was measured.
    """
    by_algorithm = {name: ("all-reduce", name) for name in ALGORITHMS}
    by_collective = {name: (name, "trees") for name in OTHER_COLLECTIVES}
    for caption, cases, networks in (
        ("All-reduce, by algorithm:", by_algorithm, ALGORITHM_NETWORKS),
        ("Other collectives, on packings of trees:", by_collective, COLLECTIVE_NETWORKS),
    ):
        yield heading("Network", "Size", *cases, caption=caption)
        for network in ["star:3"] if options.quick else networks:
            rows = on_ranks(emulated(network), _against_prediction, list(cases.values()))[0]
            yield from (line(network_label(network), *row) for row in rows)


def _against_prediction(cases: list[tuple[str, str]]) -> list[list[str]]:
    with allsum.init() as comm:
        groups, rows = {name: group_with(comm, algorithm=name) for name in ALGORITHMS}, []
        bind(comm, "all-to-all", 2 * MIB)()  # TCP's windows open.
        for size, repeats in ((MIB, 3), (4 * MIB, 1)):
            rows.append([format_size(size)])
            for collective, name in cases:
                call = bind(groups[name], collective, size)
                call()
                seconds = min(from_common_start(call, slowest_on(comm)) for _ in range(repeats))
                if comm.rank == 0:
                    predicted = Selector(comm.network, collective).forced(name, size).seconds
                    rows[-1].append(f"{seconds * 1e3:.0f} ({predicted / seconds - 1:+.0%})")
        return rows


def choice(options: RunOptions) -> Output:
    """The choice by size

    All-reduces of 8 B to 1 MiB with each algorithm forced, as a ratio to the time of the job's own
    choice, on `ring:8@100Mbit/s`, `star:4@1Gbit/s` and `hypercube:3@100Mbit/s,latency=1ms`. A ratio
    under 1 means that the forced algorithm was faster. Medians of 5 samples, or one sample where a
    call takes over 60 ms, so two groups that run the same plan can differ by a tenth.
    """
    yield heading("Network", "Size", "Default, ms", *ALGORITHMS)
    ratios = []
    for network in options.cases(CHOICE_NETWORKS, quick_index=1):
        sizes = options.cases(CHOICE_SIZES)
        times = on_ranks(emulated(network), _time_algorithms, sizes)[0]
        for size, (default_s, *forced) in zip(sizes, times, strict=True):
            cells = [f"{seconds / default_s:.2f}" for seconds in forced]
            yield line(f"`{network}`", format_size(size), f"{default_s * 1e3:.3g}", *cells)
            ratios += cells
    first, second, *_, last = sorted(ratios, key=float)
    yield f"\nOf {len(ratios)} ratios the lowest are {first} and {second}, the highest {last}."


def _time_algorithms(sizes: list[int]) -> list[list[float]]:
    with allsum.init() as comm:
        groups = [group_with(comm, algorithm=name) for name in (None, *ALGORITHMS)]
        return [back_to_back(comm, [bind(g, "all-reduce", size) for g in groups]) for size in sizes]


def long_links(options: RunOptions) -> Output:
    """Long links

    Three all-reduces of 64 MiB in a new job, each timed alone, as a share of the tree bound. The
    first includes planning and TCP's slow start.
    """
    yield heading("Network", "First call", "Second", "Third", "Simulated")
    network = "sites:2x3@1Gbit/s,uplink=200Mbit/s,uplink-latency=50ms"
    size = MIB if options.quick else 64 * MIB
    times = on_ranks(emulated(network), _time_first_calls, size)[0]
    times.append(Selector(allsum.load_network(network), "all-reduce").best(size).seconds)
    ideal_s = size / allsum.plan(network).tree_bound
    yield line(f"`{network}`", *(f"{ideal_s / seconds:.3f}" for seconds in times))


def _time_first_calls(size: int) -> list[float]:
    with allsum.init() as comm:
        call = bind(comm, "all-reduce", size)
        return [from_common_start(call, slowest_on(comm)) for _ in range(3)]


def reproducible(options: RunOptions) -> Output:
    """Reproducible sums

    The time under `ALLSUM_REPRODUCIBLE=1` over the default's. The 2 MiB figures are mostly single
    samples, good to about 15%. The cost grows where the order of the ranks fits the network badly.
    Simulated by hand at 64 MiB, an all-reduce takes 2.2 times as long on `torus:8x8`. On
    `servers:8x8` it takes 1.2 times as long, but 4.5 times for 16-bit floats, whose inputs cannot
    be added inside a machine first.
    """
    yield heading("Network", *REPRODUCIBLE_CASES)
    for shape in options.cases(REPRODUCIBLE_NETWORKS, quick_index=1):
        network = f"{shape}@200Mbit/s"
        times = on_ranks(emulated(network), _time_both_modes)[0]
        yield line(f"`{network}`", *(f"{fixed_s / usual_s:.2f}" for usual_s, fixed_s in times))


def _time_both_modes() -> list[list[float]]:
    with allsum.init() as comm:
        groups = [group_with(comm, reproducible=mode) for mode in (False, True)]
        cases = REPRODUCIBLE_CASES.values()
        return [back_to_back(comm, [bind(group, *case) for group in groups]) for case in cases]
