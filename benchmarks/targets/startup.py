"""The start-up of a job on one machine."""

import compileall
import json
import subprocess
import sys
from pathlib import Path

import allsum
from allsum.network import format_duration

from .tables import Section, heading, line, speed_up

_RANKS, _ROUNDS = 16, 7
_TITLES = {"backend": '`init_process_group("allsum")`', "numpy": "`allsum.init()`"}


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
