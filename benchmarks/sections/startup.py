"""The start-up of a job on one machine."""

import compileall
import statistics
import subprocess
import sys
from functools import partial

import allsum
from allsum.lab.job import Cluster
from allsum.network import format_duration
from benchmarks.harness.ranks import on_ranks, run_python
from benchmarks.harness.tables import Output, RunOptions, heading, line, speed_up
from benchmarks.harness.timing import timed
from benchmarks.sections.startup_forks import CASES, time_startups

_TITLES = {
    "gloo": '`init_process_group("gloo")`',
    "backend": '`init_process_group("allsum")`',
    "numpy": "`allsum.init()`",
}
_TORCH = (
    "import torch, torch.distributed as d; d.init_process_group('{}'); x = torch.ones(1); "
    "d.all_reduce(x); assert x == d.get_world_size(); d.barrier()"
)
_PROGRAMS = {
    "gloo": _TORCH.format("gloo"),
    "backend": _TORCH.format("allsum"),
    "numpy": "import allsum, numpy; comm = allsum.init(); "
    "assert comm.all_reduce(numpy.ones(1)) == comm.size; comm.barrier()",
}


def _cluster(options: RunOptions) -> Cluster:
    compileall.compile_dir(allsum.__path__[0], quiet=2)  # As pip does; a checkout may lack it.
    return Cluster(2 if options.quick else 16)


def local_ranks(options: RunOptions) -> Output:
    """Start-up

    16 ranks of one machine, from a common instant to the end of their first all-reduce, as medians
    of 7 starts. Each rank is a fresh fork of a process that has imported torch, and torch's store
    is already served. With eight ranks to a core, the processor is the limit. Gloo connects in C++
    and is loaded with torch. allsum connects in Python, and takes longer to import than to connect.
    """
    yield heading("Call", "Importing allsum", "Gloo", "allsum", "Speed-up")
    rounds = on_ranks(_cluster(options), time_startups, options.rounds(7))[0]
    gloo_s, *others = map(statistics.median, zip(*rounds, strict=True))
    for (way, imported), own_s in zip(CASES[1:], others, strict=True):
        times = map(format_duration, (gloo_s, own_s))
        counted = "done before" if imported else "counted"
        yield line(_TITLES[way], counted, *times, speed_up(own_s, gloo_s))


def whole_programs(options: RunOptions) -> Output:
    """Whole programs

    16 new Python processes, from their launch to the end of their first all-reduce, with imports.
    One run of each.
    """
    yield heading("Program", "Time")
    cluster = _cluster(options)
    subprocess.run([sys.executable, "-P", "-c", "import torch"], check=True)  # Into the file cache.
    for way, code in _PROGRAMS.items():
        # Unloading torch at exit is slow, and no part of start-up.
        _, seconds = timed(partial(run_python, cluster, "-c", f"{code}; import os; os._exit(0)"))
        yield line(_TITLES[way], f"{seconds:.1f} s")
