"""Coded collectives on emulated broadcast rings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

import allsum
from allsum.coded import Ring
from allsum.lab.job import Impairment
from benchmarks.harness.ranks import emulated, on_ranks
from benchmarks.harness.tables import Output, RunOptions, heading, line
from benchmarks.harness.timing import timed

REPEATS = 3


class CodedCase(NamedTuple):
    collective: str = "all_gather"
    load: int = 2
    distance: int = 1
    placement: str = "cyclic"
    scheme: str = "coded"  # Or "uncoded", or "tcp" for the communicator's own collective.
    value_kib: int = 512


class CodedTimes(NamedTuple):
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


def prepare(comm: allsum.Communicator, case: CodedCase) -> tuple[float, Callable[[], list[float]]]:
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
        out, seconds = timed(partial(getattr(owner, case.collective), argument))
        comm.barrier()
        if ring.traffic.link_bytes or not np.array_equal(out.reshape(expected.shape), expected):
            raise allsum.Error("the result is wrong, or did not come by multicast")
        return [seconds, sent() - before]

    return float(ring.schedule(case.collective).communication_load) * case.value_kib * 1024, call


def time_cases(cases: list[CodedCase]) -> list[CodedTimes]:
    with allsum.init(timeout=120) as comm:
        dues, calls = zip(*(prepare(comm, case) for case in cases), strict=True)
        turns = np.array([[call() for call in calls] for _ in range(1 + REPEATS)])
        times, counts = comm.all_reduce(turns, "max").T
    columns = times[:, 0], np.median(times[:, 1:], axis=1), dues, counts.max(axis=1)
    return list(map(CodedTimes, *columns))


def measure(ring: str, *cases: CodedCase, **emulation: Any) -> list[CodedTimes]:
    """Run the cases in turns, in one job."""
    return on_ranks(emulated(f"broadcast-ring:{ring}", **emulation), time_cases, cases)[0]


def broadcast_rings(options: RunOptions) -> Output:
    """Coded rings

    All on an emulated broadcast ring; nothing has run on a real radio or switch. Every result is
    checked. A time is the median of three calls after the first, each on its slowest rank. Unless
    stated, N = 12, r = 2, d = 1, values are 512 KiB, transmitters 100 Mbit/s, and the MTU 9000.

    "In use" is the share of the time for which the communication load alone would fill the
    transmitter. An idle link lets two frames through at once, so it can pass 1. At 1 Gbit/s two
    cores are the limit, so a gain on fast links is not shown. "Excess" is what the worst interface
    sent in the worst call, by the kernel's counters, beyond the load times the value size. It
    includes every header and the TCP traffic.
    """
    for table in (_speed, _sent_bytes, _loss, _pacing):
        yield from table(options)


def _speed(options: RunOptions) -> Output:
    caption = "Speed. The loads allow coding a factor of 2:"
    yield heading("All-gather", "Time", "Over coded", "Transmitter in use", caption=caption)
    names = {"coded": "Coded", "uncoded": "Uncoded, by multicast", "tcp": "`comm.all_gather`, TCP"}
    ring = f"{4 if options.quick else 12}@100Mbit/s"
    results = measure(ring, *(CodedCase(scheme=scheme) for scheme in names))
    for (scheme, name), result in zip(names.items(), results, strict=True):
        used = "" if scheme == "tcp" else f"{result.in_use(100):.2f}"
        ratio = result.seconds / results[0].seconds
        yield line(name, f"{result.seconds:.3f} s", f"{ratio:.2f}", used)


def _sent_bytes(options: RunOptions) -> Output:
    excess = "Excess, MTU 9000", "Excess, MTU 1500"
    yield heading("Collective", "r", "d", "Placement", "Load", *excess, caption="Bytes, N = 8:")
    cases = [
        CodedCase(),
        CodedCase(distance=2),
        CodedCase("all_to_all", 4, 2),
        CodedCase("all_to_all", 4, 1, "spread"),
    ]
    cases = options.cases(cases, quick_index=3)
    runs = [measure("8@100Mbit/s,distance=2", *cases, mtu=mtu) for mtu in (9000, 1500)]
    for case, *results in zip(cases, *runs, strict=True):
        load, excesses = results[0].due_bytes / case.value_kib / 1024, (r.excess for r in results)
        name = case.collective.replace("_", "-")
        yield line(name, *case[1:4], f"{load:g}", *(f"{excess:.1%}" for excess in excesses))


def _loss(options: RunOptions) -> Output:
    caption = "Loss, drawn for each receiver. TCP loses nothing here:"
    yield heading("Lost", "Duplicated", "Reordered", "Time", "Excess bytes", caption=caption)
    for chances in options.cases([(0.05, 0, 0), (0.05, 0.05, 0.05), (0.2, 0.05, 0.05)]):
        impairment = Impairment(*chances, seed=1, spare_tcp=True)
        ring = f"{4 if options.quick else 12}@100Mbit/s"
        [result] = measure(ring, CodedCase(), impairment=impairment)
        shares = (f"{chance:.0%}" for chance in chances)
        yield line(*shares, f"{result.seconds:.3f} s", f"{result.excess:.0%}")


def _pacing(options: RunOptions) -> Output:
    in_use = "In use, first call", "In use, later"
    caption = "Pacing, with no hint of the rate, N = 4:"
    yield heading("Transmitter", "Latency", "Value", *in_use, "Excess bytes", caption=caption)
    cases = (2, 0, 128), (20, 0, 1024), (100, 10, 8192), (1000, 0, 32768)
    for mbit, latency_ms, kib in options.cases(cases):
        [result] = measure(f"4@{mbit}Mbit/s,latency={latency_ms}ms", CodedCase(value_kib=kib))
        used = (f"{result.in_use(mbit, first=first):.2f}" for first in (True, False))
        yield line(
            f"{mbit} Mbit/s", f"{latency_ms} ms", f"{kib} KiB", *used, f"{result.excess:.1%}"
        )
