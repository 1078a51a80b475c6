"""Runs `allsum bench`, and groups its rows by collective and size."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from allsum import Error
from allsum.lab.bench import BenchRow, Settings, bench_launched
from allsum.lab.job import Cluster
from allsum.network import format_duration

PEERS = ("gloo", "mpi")
TITLES = {"allsum": "allsum", "gloo": "Gloo", "mpi": "Open MPI"}


@dataclass(frozen=True, slots=True)
class RowsByLibrary:
    """One collective at one size. "mpi" is the faster of Open MPI's algorithms."""

    rows: dict[str, BenchRow]

    @property
    def own(self) -> BenchRow:
        return self.rows["allsum"]

    def seconds(self, *libraries: str) -> float:
        """Return the time of the fastest of them."""
        return min(self.rows[library].time for library in libraries)

    def times(self, *libraries: str) -> list[str]:
        return [format_duration(self.rows[library].time) for library in libraries]

    def shares(self, *libraries: str) -> list[str]:
        return [f"{self.rows[name].share:.3f}" if name in self.rows else "" for name in libraries]


def measure(cluster: Cluster, settings: Settings) -> Iterator[RowsByLibrary]:
    rows = list(bench_launched(cluster, settings))
    if wrong := [row for row in rows if row.wrong]:
        raise Error(f"wrong results: {wrong[0]}")
    for _, case in groupby(rows, key=lambda row: (row.collective, row.size)):
        fastest_last = sorted(case, key=lambda row: -row.time)
        yield RowsByLibrary({row.library.removesuffix("-ring"): row for row in fastest_last})
