"""Plans that another library's sends and receives carry."""

from collections.abc import Callable
from functools import partial

import numpy as np

import allsum
from allsum.lab.bench import Settings
from allsum.lab.bench.mpirun import NO_PUT, TUNED_MALLOC
from benchmarks.harness.mpi_ranks import on_mpi_ranks
from benchmarks.harness.peers import PEERS, TITLES, measure
from benchmarks.harness.ranks import on_ranks, shared_with_peers
from benchmarks.harness.tables import MIB, Output, RunOptions, heading, line, speed_up
from benchmarks.harness.timing import Slowest, medians, torch_slowest

_NETWORKS = ("complete:4@100Mbit/s", "ring:8@100Mbit/s", "hypercube:3@100Mbit/s")


def carried(options: RunOptions) -> Output:
    """Plans on other libraries

    All-reduce of 16 MiB by `PlannedGroup` over Gloo, and by `PlannedComm` over Open MPI, on
    emulated links. Each figure is the median of 3 calls, as a share of the tree bound. Each
    library's own all-reduce is shown at its best, as under "Slow networks".
    """
    size_bytes, rounds = MIB if options.quick else 16 * MIB, options.rounds(3)
    yield heading("Network", "Carrier", "Planned", "Its own all-reduce", "Speed-up")
    for network in options.cases(_NETWORKS):
        cluster, arguments = shared_with_peers(network), (network, size_bytes, rounds)
        least_s = size_bytes / allsum.plan(network).tree_bound
        seconds = {
            "gloo": on_ranks(cluster, _over_gloo, *arguments)[0],
            "mpi": on_mpi_ranks(cluster, _over_mpi, *arguments, variables=NO_PUT | TUNED_MALLOC)[0],
        }
        own = None
        if network == _NETWORKS[0]:
            (own,) = measure(cluster, Settings(sizes=[size_bytes], against=PEERS))
        for peer, planned_s in seconds.items():
            versus = ["", ""]
            if own:
                versus = [*own.shares(peer), speed_up(planned_s, own.seconds(peer))]
            yield line(f"`{network}`", TITLES[peer], f"{least_s / planned_s:.3f}", *versus)


def _over_gloo(network: str, size_bytes: int, rounds: int) -> float:
    import torch
    import torch.distributed as dist

    from allsum.torch import PlannedGroup

    dist.init_process_group("gloo")
    planned = PlannedGroup(network)
    seconds = _time(
        lambda array: planned.all_reduce(torch.from_numpy(array)), size_bytes, rounds, torch_slowest
    )
    dist.destroy_process_group()
    return seconds


def _over_mpi(network: str, size_bytes: int, rounds: int) -> float:
    from mpi4py import MPI

    from allsum.mpi import PlannedComm

    slowest = partial(MPI.COMM_WORLD.allreduce, op=MPI.MAX)
    return _time(PlannedComm(network).all_reduce, size_bytes, rounds, slowest)


def _time(
    all_reduce: Callable[[np.ndarray], object], size_bytes: int, rounds: int, slowest: Slowest
) -> float:
    all_reduce(array := np.ones(size_bytes // 4, np.float32))
    if array.min() != array.max() or array[0] <= 1:
        raise allsum.Error("a planned all-reduce gave a wrong sum")
    return medians({"": partial(all_reduce, array)}, rounds, 0.0, slowest)[""]
