"""The soak test's table."""

import subprocess
import sys

from benchmarks.harness.ranks import ROOT
from benchmarks.harness.tables import Output, RunOptions


def faults(options: RunOptions) -> Output:
    """The soak test

    Three jobs at once run random collectives of random sizes on 3 to 8 ranks, over shared memory
    and relayed TCP, some on arrays from `comm.empty`, and recover from each injected fault. Every
    result is checked, and so is the rank that each error names. The table gives the time from a
    fault to each survivor's error, and for a time-out the time past its limit. Links are not cut
    here; in the tests, a pulled cable and a link that drops everything are named after 8.3 s.
    """
    count = "6" if options.quick else "1000"
    command = [
        sys.executable,
        "-m",
        "runtime.soak",
        "--faults",
        count,
        "--seed",
        "1",
        "--jobs",
        "3",
    ]
    yield subprocess.check_output(command, cwd=ROOT / "tests", text=True)
