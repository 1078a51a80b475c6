"""The ranks of one machine."""

import os
from collections.abc import Sequence

import numpy as np

import allsum
from allsum.lab.bench import COLLECTIVES, Settings
from allsum.lab.job import Cluster
from allsum.network import format_duration, format_size
from allsum.report.charts import Axis, Series, line_plot
from allsum.runtime.system import usable_cores
from benchmarks.harness.peers import PEERS, TITLES, measure
from benchmarks.harness.ranks import on_ranks
from benchmarks.harness.tables import KIB, MIB, Output, RunOptions, heading, line, speed_up
from benchmarks.harness.timing import medians, slowest_on

SIZES = 8, KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB
_MOST_RANKS_AT_FULL_SIZE = 8  # Every library's ranks hold their buffers at once.


def all_reduce(options: RunOptions) -> Output:
    """One machine

    All-reduce between 2 ranks, on ordinary arrays and on those of `comm.empty`, as medians of 21
    samples. Gloo's times include its stalls, which make its small calls average about three times
    their median. Calls run back to back on one array, which favours `comm.empty` up to 1 MiB: each
    core finds its share still in its own cache. A program that fills the array between calls gains
    less.

    Open MPI 4.1 stands for the best MPI. In one run by hand, MPICH 5.0.2 never beat it, and Open
    MPI 5.0.11 was 16% faster at 64 KiB and 7% at 16 MiB, and otherwise tied or lost.
    """
    shared = "`comm.empty`", "`comm.empty` over MPI"
    yield heading("Size", "Gloo", "Open MPI", "allsum", "Over MPI", *shared)
    sizes = options.cases(SIZES)
    settings = Settings(sizes=sizes, against=[*PEERS, "shared"], rounds=options.rounds(21))
    cases = list(measure(Cluster(2), settings))
    for case in cases:
        yield line(
            format_size(case.own.size),
            *case.times("gloo", "mpi", "allsum"),
            speed_up(case.own.time, case.seconds("mpi")),
            *case.times("allsum-shared"),
            speed_up(case.seconds("allsum-shared"), case.seconds("mpi")),
        )
    yield line_plot(
        [
            Series(title, [(case.own.size, case.seconds(name)) for case in cases])
            for name, title in (TITLES | {"allsum-shared": "allsum, comm.empty"}).items()
        ],
        Axis("buffer size", log=2, write=format_size),
        Axis("time", log=10, write=format_duration),
        "All-reduce between 2 ranks of one machine",
    )


def memory_floor(options: RunOptions) -> Output:
    """The memory floor

    Any all-reduce reads and writes each rank's whole array. The floor is the time in which 2 pinned
    ranks do only that, each to its own array and both at once. Medians of 15 interleaved samples.
    `comm.empty` can beat it where the arrays fit in the cache.

    Scratch memory, measured by hand: an all-reduce of 512 MiB among four ranks, one of them late,
    raises a rank's peak resident memory by 1.4 MiB on one machine, and by 11 to 12 MiB over TCP on
    `ring:4` or on two machines of two ranks.
    """
    yield heading("Size", "Floor", "allsum", "Over the floor", "`comm.empty`", "Over the floor")
    for size in options.cases([16 * MIB, 64 * MIB, 256 * MIB]):
        floor_s, *times = on_ranks(Cluster(2), _time_against_floor, size, options.rounds(15))[0]
        cells = (cell for s in times for cell in (format_duration(s), f"{s / floor_s:.2f}"))
        yield line(format_size(size), format_duration(floor_s), *cells)


def _time_against_floor(size_bytes: int, rounds: int) -> list[float]:
    with allsum.init() as comm:
        cores = sorted(usable_cores())
        os.sched_setaffinity(0, {cores[comm.rank % len(cores)]})
        x, shared = np.zeros(size_bytes // 4, np.float32), comm.empty(size_bytes // 4, np.float32)
        shared[...] = 0
        calls = {
            "floor": lambda: np.negative(x, out=x),
            "ordinary": lambda: comm.all_reduce(x),
            "shared": lambda: comm.all_reduce(shared),
        }
        for call in calls.values():
            call()
        return list(medians(calls, rounds, 0.04, slowest_on(comm)).values())


def crowded(options: RunOptions) -> Output:
    """More ranks than cores

    All-reduce on one machine with twice as many ranks as cores, as medians of 11 samples. Open MPI
    runs with `mpi_yield_when_idle`.
    """
    return _against_mpi(options, [2 * len(usable_cores())])


def many(options: RunOptions) -> Output:
    """A core for each rank

    All-reduce among 8 and 16 ranks of one machine, as medians of 11 samples.
    """
    if counts := [count for count in (8, 16) if count <= len(usable_cores())]:
        yield from _against_mpi(options, counts)
    else:
        yield "Not measured: 8 ranks with a core each need a larger machine."


def _against_mpi(options: RunOptions, counts: Sequence[int]) -> Output:
    yield heading("Ranks", "Size", "Open MPI", "allsum", "Over MPI")
    for count in counts:
        sizes = options.cases(SIZES if count <= _MOST_RANKS_AT_FULL_SIZE else SIZES[:-1])
        settings = Settings(sizes=sizes, against=["mpi"], rounds=options.rounds(11))
        for case in measure(Cluster(count), settings):
            gain = speed_up(case.own.time, case.seconds("mpi"))
            yield line(count, format_size(case.own.size), *case.times("mpi", "allsum"), gain)


def other_collectives(options: RunOptions) -> Output:
    """Other collectives on one machine

    Between 2 ranks, on ordinary arrays, as medians of 9 samples. Where there is nothing to add,
    Open MPI copies the data once, through the kernel, and allsum twice, through shared memory.
    """
    yield heading("Collective", "Size", "Gloo", "Open MPI", "allsum", "Over MPI")
    others = [name for name in COLLECTIVES if name != "all-reduce"]
    sizes = options.cases([64 * KIB, MIB, 16 * MIB])
    for case in measure(Cluster(2), Settings(others, sizes, PEERS, options.rounds(9))):
        yield line(
            case.own.collective,
            format_size(case.own.size),
            *case.times("gloo", "mpi", "allsum"),
            speed_up(case.own.time, case.seconds("mpi")),
        )
