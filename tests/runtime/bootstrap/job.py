"""The one script that every launcher starts: `job.py [MARK [COMPANY]]`.

MARK tells jobs apart. COMPANY is DIRECTORY:COUNT, and holds each rank but rank 0 back until the
rank 0 of that many jobs is about to listen, so that jobs which share a meeting place must clash.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np

import allsum

RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def wait_for_company(mark, directory, count):
    if next(os.environ[name] for name in RANKS if name in os.environ) == "0":
        Path(directory, mark).touch()
        return
    deadline = time.monotonic() + 50
    while len(os.listdir(directory)) < int(count):
        assert time.monotonic() < deadline, "the other job has not started"
        time.sleep(0.01)
    time.sleep(0.2)


def main(mark="0", company=None, **options):
    if company:
        wait_for_company(mark, *company.split(":"))
    with allsum.init(**options) as comm:
        ramp = np.arange(50_000)
        total = comm.all_reduce(ramp * (comm.rank + 1))
        np.testing.assert_array_equal(total, ramp * sum(range(comm.size + 1)))
        names = comm.all_gather(np.frombuffer(socket.gethostname().encode().ljust(64), np.uint8))
        report = {
            "rank": comm.rank,
            "size": comm.size,
            "hosts": [bytes(name).decode().strip() for name in names],
            "marks": comm.all_gather(int(mark)).tolist(),
        }
    os.write(1, json.dumps(report).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
