"""The ranks of one machine."""

from collections.abc import Sequence

from allsum.lab.bench import COLLECTIVES, Settings
from allsum.lab.job import Cluster
from allsum.network import format_duration, format_size
from allsum.report.charts import Axis, Series, line_plot
from allsum.runtime.system import usable_cores

from .races import KIB, MIB, PEERS, measure
from .tables import Section, heading, line, speed_up

# The least speed-ups over MPI, by size.
_TARGETS = {8: 1.2, KIB: 1.5, 64 * KIB: 2, MIB: 1.2, 16 * MIB: 1.7, 64 * MIB: 1.7}
_SHARED_TARGET, _LARGE_BYTES = 3, 64 * KIB
_LIBRARIES = {
    "allsum": "allsum",
    "gloo": "Gloo",
    "mpi": "Open MPI",
    "allsum-shared": "allsum, comm.empty",
}
_MOST_RANKS_AT_FULL_SIZE = 8  # Every contender's ranks hold their buffers at once.


def all_reduce() -> Section:
    """All-reduce between 2 ranks of one machine"""
    comparison = "Over MPI", "Target"
    yield heading("Size", "Gloo", "Open MPI", "allsum", *comparison, "`comm.empty`", *comparison)
    settings = Settings(sizes=list(_TARGETS), against=[*PEERS, "shared"], rounds=21)
    cases = list(measure(Cluster(2), settings))
    for case in cases:
        size, mpi_s = case.own.size, case.seconds("mpi")
        shared_target = _SHARED_TARGET if size >= _LARGE_BYTES else None
        yield line(
            format_size(size),
            *case.times("gloo", "mpi", "allsum"),
            *speed_up(case.own.time, mpi_s, _TARGETS[size]),
            *case.times("allsum-shared"),
            *speed_up(case.seconds("allsum-shared"), mpi_s, shared_target),
        )
    yield line_plot(
        [
            Series(title, [(case.own.size, case.seconds(name)) for case in cases])
            for name, title in _LIBRARIES.items()
        ],
        Axis("buffer size", log=2, write=format_size),
        Axis("time", log=10, write=format_duration),
        "All-reduce between 2 ranks of one machine",
    )


def crowded() -> Section:
    """All-reduce with twice as many ranks as cores"""
    return _against_mpi([2 * len(usable_cores())])


def many() -> Section:
    """All-reduce among 8 and 16 ranks that have a core each"""
    if counts := [count for count in (8, 16) if count <= len(usable_cores())]:
        yield from _against_mpi(counts)
    else:
        yield "Not measured: 8 ranks with a core each need a larger machine."


def _against_mpi(counts: Sequence[int]) -> Section:
    yield heading("Ranks", "Size", "Open MPI", "allsum", "Over MPI", "Target")
    for count in counts:
        sizes = list(_TARGETS)[: None if count <= _MOST_RANKS_AT_FULL_SIZE else -1]
        for case in measure(Cluster(count), Settings(sizes=sizes, against=["mpi"], rounds=11)):
            yield line(
                str(count),
                format_size(case.own.size),
                *case.times("mpi", "allsum"),
                *speed_up(case.own.time, case.seconds("mpi"), 1),
            )


def other_collectives() -> Section:
    """Other collectives between 2 ranks of one machine"""
    yield heading("Collective", "Size", "Gloo", "Open MPI", "allsum", "Over MPI", "Target")
    others = [name for name in COLLECTIVES if name != "all-reduce"]
    for case in measure(Cluster(2), Settings(others, [_LARGE_BYTES, MIB, 16 * MIB], PEERS, 9)):
        yield line(
            case.own.collective,
            format_size(case.own.size),
            *case.times("gloo", "mpi", "allsum"),
            *speed_up(case.own.time, case.seconds("mpi"), 1 if case.own.size else None),
        )
