"""What healing costs a healthy job, and for how long a fault pauses a call."""

import logging
import os
import threading
import time
from functools import partial
from unittest import mock

import numpy as np

import allsum
from allsum.network import format_duration, format_size
from benchmarks.harness.ranks import emulated, on_ranks
from benchmarks.harness.tables import KIB, MIB, Output, RunOptions, heading, line
from benchmarks.harness.timing import medians, slowest_on

_SIZES = {
    ("line:2@100Gbit/s", "cubic"): [8, 64 * KIB, 256 * KIB, MIB, 16 * MIB],
    ("line:2@100Gbit/s", "bbr"): [MIB, 16 * MIB],
    ("complete:4@1Gbit/s", "bbr"): [8, MIB],
}
_FAULTS = [
    ("ring:4@100Mbit/s", "reset_connections"),
    ("ring:4@100Mbit/s", "pull_cable"),
    ("rails:3x2@100Mbit/s", "drop_everything"),
]


def cost_and_pauses(options: RunOptions) -> Output:
    """Healing

    A rank keeps what it sends until the peer acknowledges it. In the first table an ordinary job
    takes turns with one under `ALLSUM_HEAL=0`, in the same processes. Two jobs differ by chance
    too, so the table has the median of five such pairs, and their range. The fastest link is
    limited by the processor, which is the worst case. In the second table, one of rank 0's links
    fails during all-reduces of 1 MiB, and the pause is what that adds to one call.

    Where the system's TCP is BBR, the first calls after a pause cost more, though allsum changes to
    cubic. Each sample here follows a pause. The likely cause is that the kernel still paces the
    socket, by a round trip that a delayed acknowledgement has lengthened.
    """
    columns = "Network", "System's TCP", "All-reduce", "Time", "Cost", "Range"
    yield heading(*columns, caption="With no fault:")
    for (network, congestion), sizes in options.cases(_SIZES.items()):
        cluster = emulated(network, congestion=congestion)
        runs = [
            on_ranks(cluster, _time_calls, sizes, options.rounds(40))[0]
            for _ in range(options.rounds(5))
        ]
        for size, (healing_s, strict_s) in zip(sizes, np.transpose(runs, (1, 2, 0)), strict=True):
            costs = healing_s / strict_s - 1
            yield line(
                f"`{network}`",
                congestion,
                format_size(size),
                format_duration(np.median(healing_s)),
                f"{np.median(costs):.1%}",
                f"{costs.min():.1%} to {costs.max():.1%}",
            )
    yield heading("Network", "Fault", "Pause", caption="With a fault:")
    for network, fault in options.cases(_FAULTS):
        pause_s = max(on_ranks(emulated(network), _time_pause, fault))
        yield line(f"`{network}`", f"`{fault}`", f"{pause_s:.2f} s")


def _time_calls(sizes: list[int], rounds: int) -> list[list[float]]:
    with mock.patch.dict(os.environ, ALLSUM_HEAL="0"):
        strict = allsum.init()
    # The job that keeps the ranks in step is slowed by it, so that is a third.
    with strict, allsum.init() as comm, allsum.init() as pacer:
        timings = []
        for size in sizes:
            x = np.random.default_rng(comm.rank).integers(0, 1 << 32, size // 4, np.uint32)
            calls = {each: partial(each.all_reduce, x) for each in (comm, strict)}
            for call in calls.values():
                call()
            timings.append(list(medians(calls, rounds, 0.005, slowest_on(pacer)).values()))
        return timings


def _time_pause(fault: str) -> float:
    from allsum.lab import faults

    logging.getLogger("allsum").setLevel(logging.ERROR)
    with allsum.init() as comm:
        x = np.random.default_rng(comm.rank).integers(0, 1 << 32, MIB // 4, np.uint32)
        comm.all_reduce(x)
        if comm.rank == 0:
            threading.Timer(0.3, getattr(faults, fault), [0]).start()
        seconds = []
        for _ in range(20):
            start = time.monotonic()
            comm.all_reduce(x)
            seconds.append(time.monotonic() - start)
        return max(seconds) - min(seconds)
