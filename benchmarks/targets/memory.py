"""How near a large all-reduce on one machine comes to the speed of memory.

Whatever its method, an all-reduce reads and writes every rank's whole array. The floor is the time
in which the ranks do only that, each to its own array and all at once.
"""

import os

import numpy as np

import allsum
from allsum.lab.job import Cluster
from allsum.network import format_duration, format_size
from allsum.runtime.system import usable_cores

from .races import MIB
from .ranks import on_ranks
from .tables import Section, heading, line
from .timing import take_turns

_SIZES = 16 * MIB, 64 * MIB, 256 * MIB
_ROUNDS, _SAMPLE_S = 15, 0.04


def floor() -> Section:
    """A large all-reduce between 2 ranks, against reading and writing their arrays once"""
    yield heading("Size", "Floor", "allsum", "Over the floor", "`comm.empty`", "Over the floor")
    for size in _SIZES:
        floor_s, *times = on_ranks(Cluster(2), _time_calls, size)
        cells = (cell for s in times for cell in (format_duration(s), f"{s / floor_s:.2f}"))
        yield line(format_size(size), format_duration(floor_s), *cells)


def _time_calls(size_bytes: int) -> list[float]:
    with allsum.init() as comm:
        cores = sorted(usable_cores())
        os.sched_setaffinity(0, {cores[comm.rank % len(cores)]})
        x, shared = np.zeros(size_bytes // 4, np.float32), comm.empty(size_bytes // 4, np.float32)
        shared[...] = 0
        calls = [
            lambda: np.negative(x, out=x),
            lambda: comm.all_reduce(x),
            lambda: comm.all_reduce(shared),
        ]
        for call in calls:
            call()
        seconds = take_turns(
            dict(zip(("floor", "staged", "shared"), calls, strict=True)),
            _ROUNDS,
            _SAMPLE_S,
            lambda value: float(comm.all_reduce(np.array(value), "max")),
        )
    return list(seconds.values())
