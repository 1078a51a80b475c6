"""What a call through `allsum.mpi` costs over the communicator's own."""

from collections.abc import Callable
from typing import Any

import numpy as np

import allsum
from allsum.lab.job import Cluster
from benchmarks.harness.mpi_ranks import on_mpi_ranks
from benchmarks.harness.tables import Output, RunOptions, heading, line
from benchmarks.harness.timing import Action, medians, slowest_on

_ELEMENTS = 8


def overhead(options: RunOptions) -> Output:
    """Programs written with mpi4py

    Two ranks on one machine make calls of 64 bytes a rank: through `allsum.mpi`, through the
    nearest calls of allsum's communicator, and through mpi4py on Open MPI. The three take turns in
    the same processes. `typed` is `[x, MPI.DOUBLE]`. In the rows with a send, each rank sends once
    and receives once. Times are medians, in microseconds. The communicator's `recv(wait=False)`
    wakes the background thread, which `Irecv` does not, so its time varies between runs, from
    12 to 44 microseconds.
    """
    yield heading("Call", "`allsum.mpi`", "Communicator", "Difference", "mpi4py")
    for name, (layer_s, own_s, peer_s) in on_mpi_ranks(Cluster(2), _time, options.rounds(40))[0]:
        times = layer_s, own_s, layer_s - own_s, peer_s
        yield line(f"`{name}`", *(f"{seconds * 1e6:.1f}" for seconds in times))


def _calls(MPI: Any, comm: allsum.Communicator) -> dict[str, tuple[Action, Action]]:
    """Return each call as it is written with `MPI`, and with the communicator."""
    world, other, in_place, double = MPI.COMM_WORLD, 1 - comm.rank, MPI.IN_PLACE, MPI.DOUBLE
    x, y = np.zeros((2, _ELEMENTS))
    rows, more_rows = np.zeros((2, comm.size, _ELEMENTS))

    def all_reduce() -> None:
        comm.all_reduce(x)

    def both(send: Callable[..., Any], receive: Callable[..., Any]) -> Action:
        return lambda: (send(x, other), receive(y, other))

    return {
        "Allreduce(x, y)": (lambda: world.Allreduce(x, y), all_reduce),
        "Allreduce(IN_PLACE, x)": (lambda: world.Allreduce(in_place, x), all_reduce),
        "Allreduce(typed, typed)": (lambda: world.Allreduce([x, double], [y, double]), all_reduce),
        "Iallreduce, Wait": (
            lambda: world.Iallreduce(x, y).Wait(),
            lambda: comm.all_reduce(x, wait=False).result(),
        ),
        "Reduce": (lambda: world.Reduce(x, y), lambda: comm.reduce(x)),
        "Bcast": (lambda: world.Bcast(x), lambda: comm.broadcast(x)),
        "Allgather": (lambda: world.Allgather(x, rows), lambda: comm.all_gather(x, out=rows)),
        "Gather": (lambda: world.Gather(x, rows), lambda: comm.gather(x, out=rows)),
        "Scatter": (lambda: world.Scatter(rows, y), lambda: comm.scatter(rows, out=y)),
        "Alltoall": (
            lambda: world.Alltoall(rows, more_rows),
            lambda: comm.all_to_all(rows, out=more_rows),
        ),
        "Reduce_scatter_block": (
            lambda: world.Reduce_scatter_block(rows, y),
            lambda: comm.reduce_scatter(rows, out=y),
        ),
        "Allgatherv": (
            lambda: world.Allgatherv(x, [rows, [_ELEMENTS] * 2]),
            lambda: comm.all_gatherv(x),
        ),
        "Gatherv": (lambda: world.Gatherv(x, [rows, [_ELEMENTS] * 2]), lambda: comm.gatherv(x)),
        "Barrier": (lambda: world.Barrier(), lambda: comm.barrier()),
        "Send, Recv": (both(world.Send, world.Recv), both(comm.send, comm.recv)),
        "Sendrecv": (lambda: world.Sendrecv(x, other, 0, y, other), both(comm.send, comm.recv)),
        "Irecv, Send, Wait": (
            lambda: (world.Irecv(y, other), world.Send(x, other))[0].Wait(),
            lambda: (comm.recv(y, other, wait=False), comm.send(x, other))[0].result(),
        ),
    }


def _time(rounds: int) -> list[tuple[str, list[float]]]:
    import mpi4py.MPI

    from allsum.mpi import MPI

    with allsum.init() as comm:
        peers, times = _calls(mpi4py.MPI, comm), []
        for name, calls in _calls(MPI, comm).items():
            actions = dict(enumerate([*calls, peers[name][0]]))
            for action in actions.values():
                action()
            times.append((name, list(medians(actions, rounds, 0.002, slowest_on(comm)).values())))
        return times
