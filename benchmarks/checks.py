"""Measures what the signature check costs an all-reduce, and prints a Markdown table.

    python benchmarks/checks.py

allsum has no switch for the check. Between machines, this script makes a group whose exchange has
no steps, and interleaves its calls with those of an ordinary group. On one machine the check is
also what lets the ranks start, so the figure is a ceiling: the time of a whole barrier.
"""

import statistics
import subprocess
import sys
import time
from unittest import mock

import numpy as np

import allsum
from allsum.runtime import pattern

PLACES = [None, "line:2@100Gbit/s", "complete:4@1Gbit/s", "ring:8@100Mbit/s"]
SIZE, SECONDS, SAMPLE_S = 1 << 20, 10, 0.005


def measure() -> None:
    with allsum.init() as comm:
        x = np.zeros(SIZE // 4, np.float32)

        def sample(call, repeats):
            comm.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            mean = (time.perf_counter() - start) / repeats
            return float(comm.all_reduce(np.array(mean), "max"))

        with mock.patch.object(pattern, "steps_for", return_value=[]):
            unchecked = comm.subgroup(range(comm.size))
        other = (lambda: unchecked.all_reduce(x)) if comm.network_given else comm.barrier
        calls = [lambda: comm.all_reduce(x), other]
        once = [sample(call, 2) for call in calls * 2][2]
        repeats = int(SAMPLE_S / once) + 1
        pairs = []
        for turn in range(int(SECONDS / 2 / once / repeats)):
            step = 1 if turn % 2 else -1
            pairs.append([sample(call, repeats) for call in calls[::step]][::step])
        if comm.rank == 0:
            whole = statistics.median(checked for checked, _ in pairs)
            ratio = statistics.median(rest / checked for checked, rest in pairs)
            cost = f"{1 / ratio - 1:.1%}" if comm.network_given else f"under {ratio:.1%}"
            print(f"{whole * 1e3:.3g} ms | {cost} |")


def main() -> None:
    print("| Where | All-reduce of 1 MiB | Cost of the check |\n|---|---|---|")
    for network in PLACES:
        print(f"| `{network}` | " if network else "| one machine | ", end="", flush=True)
        where = ["--emulate", network] if network else ["-n", "2"]
        launch = [sys.executable, "-m", "allsum", "run", *where, "--"]
        subprocess.run([*launch, sys.executable, __file__, "--rank"], check=True, timeout=300)


if __name__ == "__main__":
    measure() if "--rank" in sys.argv else main()
