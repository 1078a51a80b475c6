"""The coded ring's targets, on emulated broadcast rings.

    python benchmarks/coded.py [speed] [bytes] [loss] [pacing]

Prints Markdown tables. The script starts itself as the ranks of each ring. Every result is checked.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import psutil

import allsum
from allsum.coded import Ring

REPEATS = 3


class Case(NamedTuple):
    collective: str = "all_gather"
    load: int = 2
    distance: int = 1
    placement: str = "cyclic"
    scheme: str = "coded"  # Or "uncoded", or "tcp" for the communicator's own collective.
    value_kib: int = 512


class Result(NamedTuple):
    first_s: float
    seconds: float  # The median of the later calls, each timed on its slowest rank.
    due_bytes: float  # The load times the value size.
    most_bytes: float  # That any interface sent in any call.

    @property
    def excess(self) -> float:
        return self.most_bytes / self.due_bytes - 1

    def in_use(self, mbit: int, *, first: bool = False) -> float:
        """Return the share of the call for which the load alone would occupy the transmitter."""
        return self.due_bytes * 8e-6 / mbit / (self.first_s if first else self.seconds)


def prepare(comm: allsum.Communicator, case: Case) -> tuple[float, Callable[[], list[float]]]:
    """Return the bytes due, and a function that gives one call's seconds and bytes sent."""
    options = {"placement": case.placement, "coded": case.scheme == "coded"}
    ring = Ring(comm, case.load, case.distance, transport="multicast", **options)
    rows = comm.size if case.collective == "all_to_all" else 1

    def value(file: int) -> np.ndarray:
        return np.random.default_rng(file).integers(1 << 63, size=(rows, case.value_kib * 128))

    def sent() -> int:
        return psutil.net_io_counters(pernic=True)[f"link{comm.rank}"].bytes_sent

    values = {file: value(file) for file in ring.files}
    expected = np.stack([value(file)[comm.rank % rows] for file in range(comm.size)])
    owner, argument = (comm, values[comm.rank]) if case.scheme == "tcp" else (ring, values)

    def call() -> list[float]:
        before = sent()
        comm.barrier()
        start = time.perf_counter()
        out = getattr(owner, case.collective)(argument)
        seconds = time.perf_counter() - start
        comm.barrier()
        if ring.traffic.link_bytes or not np.array_equal(out.reshape(expected.shape), expected):
            sys.exit("the result is wrong, or did not come by multicast")
        return [seconds, sent() - before]

    return float(ring.schedule(case.collective).communication_load) * case.value_kib * 1024, call


def rank_main(cases: list[Case]) -> None:
    comm = allsum.init(timeout=120)
    dues, calls = zip(*(prepare(comm, case) for case in cases), strict=True)
    turns = np.array([[call() for call in calls] for _ in range(1 + REPEATS)])
    times, counts = comm.all_reduce(turns, "max").T
    if comm.rank == 0:
        columns = times[:, 0], np.median(times[:, 1:], axis=1), dues, counts.max(axis=1)
        print(json.dumps(np.stack(columns, axis=1).tolist()))


def measure(ring: str, *cases: Case, options: str = "") -> list[Result]:
    """Run the cases in turns, in one job."""
    command = [sys.executable, "-m", "allsum", "run", "--emulate", f"broadcast-ring:{ring}"]
    command += [*options.split(), "--", sys.executable, __file__, "--rank", json.dumps(cases)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True)
    return [Result(*row) for row in json.loads(done.stdout)]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def head(*names: str) -> None:
    print()
    row(*names)
    print("|" + "---|" * len(names))


def speed() -> None:
    head("All-gather", "Time", "Over coded", "Transmitter in use")
    names = {"coded": "Coded", "uncoded": "Uncoded, by multicast", "tcp": "`comm.all_gather`, TCP"}
    results = measure("12@100Mbit/s", *(Case(scheme=scheme) for scheme in names))
    for (scheme, name), result in zip(names.items(), results, strict=True):
        used = "" if scheme == "tcp" else f"{result.in_use(100):.2f}"
        row(name, f"{result.seconds:.3f} s", f"{result.seconds / results[0].seconds:.2f}", used)


def sent_bytes() -> None:
    head("Collective", "r", "d", "Placement", "Load", "Excess, MTU 9000", "Excess, MTU 1500")
    cases = [Case(), Case(distance=2), Case("all_to_all", 4, 2), Case("all_to_all", 4, 1, "spread")]
    runs = [measure("8@100Mbit/s,distance=2", *cases, options=f"--mtu {m}") for m in (9000, 1500)]
    for case, *results in zip(cases, *runs, strict=True):
        load, excesses = results[0].due_bytes / case.value_kib / 1024, (r.excess for r in results)
        name = case.collective.replace("_", "-")
        row(name, *case[1:4], f"{load:g}", *(f"{excess:.1%}" for excess in excesses))


def loss() -> None:
    head("Lost", "Duplicated", "Reordered", "Time", "Excess bytes")
    for shares in (("5%", "0%", "0%"), ("5%", "5%", "5%"), ("20%", "5%", "5%")):
        options = "--loss {} --duplicate {} --reorder {} --spare-tcp --seed 1".format(*shares)
        [result] = measure("12@100Mbit/s", Case(), options=options)
        row(*shares, f"{result.seconds:.3f} s", f"{result.excess:.0%}")


def pacing() -> None:
    head("Transmitter", "Latency", "Value", "In use, first call", "In use, later", "Excess bytes")
    for mbit, latency_ms, kib in ((2, 0, 128), (20, 0, 1024), (100, 10, 8192), (1000, 0, 32768)):
        [result] = measure(f"4@{mbit}Mbit/s,latency={latency_ms}ms", Case(value_kib=kib))
        used = (f"{result.in_use(mbit, first=first):.2f}" for first in (True, False))
        row(f"{mbit} Mbit/s", f"{latency_ms} ms", f"{kib} KiB", *used, f"{result.excess:.1%}")


PARTS = {"speed": speed, "bytes": sent_bytes, "loss": loss, "pacing": pacing}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank_main([Case(*fields) for fields in json.loads(sys.argv[2])])
    elif set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
