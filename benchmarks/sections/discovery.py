"""What finding and measuring the network adds to `init()`."""

import tempfile
from functools import partial

import allsum
from benchmarks.harness.ranks import emulated, on_ranks
from benchmarks.harness.tables import Output, RunOptions, heading, line
from benchmarks.harness.timing import timed

_NETWORKS = [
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


def start_times(options: RunOptions) -> Output:
    """Discovery

    Rank 0's time in `init()`, from when all ranks are running: with the network given, measured,
    and read from the cache. One start of each. The last column compares the all-reduce that is
    planned on the measured network with that on the true one.

    64 machines saturate two cores, so those rows vary from run to run: measuring adds 4 to 28 s,
    and the cache often misses, so pass a saved network file. The predicted rate stays within 5%.
    """
    yield heading("Network", "Given", "Measured", "Cached", "Predicted rate over the true")
    for shape in ["ring:3@100Mbit/s"] if options.quick else _NETWORKS:
        with tempfile.TemporaryDirectory() as cache:
            cluster, variables = emulated(shape, hidden=True), {"ALLSUM_CACHE": cache}
            seconds, found = on_ranks(cluster, _time_starts, shape, variables=variables)[0]
        ratio = allsum.plan(found).rate / allsum.plan(shape).rate
        yield line(f"`{shape}`", *(f"{s:.2f} s" for s in seconds), f"{ratio:.2f}")


def _time_starts(shape: str) -> tuple[list[float], dict]:
    """Return the times of the three starts, and the network that the second measured."""
    times, networks = [], []
    with allsum.init(shape) as outer:
        for network in (shape, None, None):
            outer.barrier()
            comm, seconds = timed(partial(allsum.init, network))
            with comm:
                times.append(seconds)
                networks.append(comm.network.to_dict())
                outer.barrier()
    return times, networks[1]
