"""The start-up of a job on one machine."""

import compileall
import json
import subprocess
import sys
import time
from pathlib import Path

import allsum
from allsum.lab.job import Cluster, Job
from allsum.lab.launcher import Launch
from allsum.network import format_duration

from .tables import Section, heading, line, speed_up

_RANKS, _ROUNDS = 16, 7
_TITLES = {"backend": '`init_process_group("allsum")`', "numpy": "`allsum.init()`"}
_TORCH = (
    "import torch, torch.distributed as d; d.init_process_group('{}'); x = torch.ones(1); "
    "d.all_reduce(x); assert x == {}; d.barrier()"
)
_PROGRAMS = {
    '`init_process_group("gloo")`': _TORCH.format("gloo", _RANKS),
    _TITLES["backend"]: _TORCH.format("allsum", _RANKS),
    _TITLES["numpy"]: "import allsum, numpy; comm = allsum.init(); "
    f"assert comm.all_reduce(numpy.ones(1)) == {_RANKS}; comm.barrier()",
}


def whole_programs() -> Section:
    """16 new Python processes that import their library, meet and make an all-reduce, once each"""
    yield heading("Program", "Time")
    compileall.compile_dir(allsum.__path__[0], quiet=2)
    subprocess.run([sys.executable, "-P", "-c", "import torch"], check=True)  # Into the file cache.
    for title, code in _PROGRAMS.items():
        # Taking torch apart at exit is slow, and no part of start-up.
        command = [sys.executable, "-P", "-c", f"{code}; import os; os._exit(0)"]
        start = time.monotonic()
        with Launch(Job(Cluster(_RANKS).ranks(command), None), stdout=2) as launch:
            launch.wait()
        yield line(title, f"{time.monotonic() - start:.1f} s")


def local_ranks() -> Section:
    """From a common start until 16 ranks of one machine have met and made an all-reduce"""
    yield heading("Call", "Importing allsum", "Gloo", "allsum", "Speed-up", "Target")
    compileall.compile_dir(allsum.__path__[0], quiet=2)  # As pip does; a checkout may lack it.
    script = Path(__file__).with_name("startup_forks.py")
    result = subprocess.run(
        [sys.executable, "-P", script, str(_RANKS), str(_ROUNDS)], stdout=subprocess.PIPE
    )
    if result.returncode:
        raise allsum.Error(f"{script.name} exited with status {result.returncode}")
    seconds = {(way, imported): median for way, imported, median in json.loads(result.stdout)}
    gloo_s = seconds.pop(("gloo", False))
    for (way, imported), own_s in seconds.items():
        yield line(
            _TITLES[way],
            "done before" if imported else "counted",
            *map(format_duration, (gloo_s, own_s)),
            *speed_up(own_s, gloo_s, 1),
        )
