"""Measures what finding the network adds to `init()`, and prints a Markdown table.

    python benchmarks/discovery.py [NETWORK...]

Every network is emulated, and hidden from the ranks. Run it on an idle machine.
"""

import argparse
import os
import tempfile
import time

from targets.races import emulated
from targets.ranks import on_ranks
from targets.tables import heading, line

import allsum

NETWORKS = [
    "star:8@100Mbit/s",
    "ring:8@100Mbit/s",
    "complete:8@50Mbit/s",
    "rails:8x2@100Mbit/s",
    "sites:2x4@200Mbit/s,uplink=20Mbit/s",
    "sites:2x4@400Mbit/s,uplink=200Mbit/s,uplink-latency=25ms",
    "star:64@25Mbit/s",
    "torus:8x8@10Mbit/s",
    "sites:4x16@25Mbit/s,uplink=100Mbit/s",
]


def time_starts(shape: str) -> tuple[list[float], dict]:
    """Time `init()` three ways, from when all the ranks are there. Also return what it found."""
    seconds = []
    with allsum.init(shape) as timer:
        for network in (shape, None, None):
            timer.barrier()
            began = time.monotonic()
            with allsum.init(network) as comm:
                seconds.append(time.monotonic() - began)
                if len(seconds) == 2:
                    found = comm.network.to_dict()
                timer.barrier()
    return seconds, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=NETWORKS, help="shapes")
    shapes = parser.parse_args().networks
    print(heading("Network", "Given", "Measured", "Cached", "Predicted rate over the true"))
    for shape in shapes:
        with tempfile.TemporaryDirectory() as os.environ["ALLSUM_CACHE"]:
            seconds, found = on_ranks(emulated(shape, hidden=True), time_starts, shape)
        ratio = allsum.plan(found).rate / allsum.plan(shape).rate
        print(line(f"`{shape}`", *(f"{s:.2f} s" for s in seconds), f"{ratio:.2f}"), flush=True)


if __name__ == "__main__":
    main()
