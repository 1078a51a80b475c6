"""One rank of one library: `python -m allsum.lab.bench.worker LIBRARY DIRECTORY [CORE...]`.

It takes requests over a socket in the benchmark's private directory. Between them it sleeps in a
read, so it costs the other libraries nothing.
"""

import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Client

import allsum
from allsum.lab.bench.interfaces import Interfaces
from allsum.lab.bench.libraries import AllsumGroup, GlooGroup, Join, MpiGroup
from allsum.lab.bench.sampler import Sampler


def _start(library: str, directory: str, job_rank: int, stack: ExitStack) -> Join:
    """Import the library, and return what joins its group. That waits for the first request, so
    that no other library is starting up while allsum measures a hidden network."""
    if library.startswith("allsum"):
        shared = library == "allsum-shared"
        return lambda *_: AllsumGroup(stack.enter_context(allsum.init()), shared)
    if library == "gloo":
        import torch.distributed as dist

        return partial(GlooGroup, dist.FileStore(os.path.join(directory, "store")), job_rank)
    return partial(_join_mpi, job_rank, library == "mpi-ring")


def _join_mpi(
    job_rank: int, ring: bool, order: tuple[int, ...], interfaces: Interfaces
) -> MpiGroup:
    # Their names differ from machine to machine, so mpirun cannot set them. MPI reads this once.
    os.environ.update(OMPI_MCA_btl_tcp_if_include=interfaces[job_rank])
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != int(os.environ["OMPI_COMM_WORLD_SIZE"]):
        raise allsum.Error("mpi4py was built for another MPI than the mpirun on the PATH")
    return MpiGroup(order, job_rank, ring)


def _serve(library: str, directory: str, *cores: str) -> None:
    job_rank = int(os.environ["OMPI_COMM_WORLD_RANK" if library.startswith("mpi") else "RANK"])
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, {int(cores[job_rank % len(cores)])})
    with ExitStack() as stack:
        sampler = Sampler(_start(library, directory, job_rank, stack))
        channel = stack.enter_context(Client(os.path.join(directory, "socket")))
        with suppress(EOFError):
            while True:
                channel.send(sampler.sample(channel.recv()))


if __name__ == "__main__":
    try:
        _serve(*sys.argv[1:])
    except allsum.Error as error:
        sys.exit(f"allsum: {error}")
