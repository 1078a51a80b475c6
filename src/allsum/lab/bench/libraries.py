"""Each collective in each library, called in that library's fastest ordinary way."""

import os
from collections.abc import Callable
from typing import Any, Protocol
from unittest import mock

import numpy as np

from allsum.lab.bench.interfaces import Interfaces
from allsum.lab.bench.operands import Allocator, Operands

BoundCall = Callable[[], object]


class LibraryGroup(Protocol):
    """One rank's membership of a library's group."""

    rank: int
    size: int
    empty: Allocator

    def barrier(self) -> None:
        """Wait for every rank."""

    def bind(self, operands: Operands, in_place: bool) -> BoundCall:
        """Return the call to time. `in_place` matters only where the library offers a choice."""


# Makes the group that has a rank order, on each rank's interfaces.
Join = Callable[[tuple[int, ...], Interfaces], LibraryGroup]


class AllsumGroup:
    """An allsum communicator. If `shared`, its arrays come from `comm.empty`."""

    def __init__(self, comm: Any, shared: bool = False) -> None:
        self._comm = comm
        self.empty: Allocator = comm.empty if shared else np.empty
        self.rank: int = comm.rank
        self.size: int = comm.size

    def barrier(self) -> None:
        self._comm.barrier()

    def bind(self, operands: Operands, in_place: bool) -> BoundCall:
        comm, source, result = self._comm, operands.source, operands.result
        receiver = operands.receiver
        parts, whole = (source, result) if self.rank == 0 else (None, None)
        calls: dict[str, BoundCall] = {
            "all-reduce": lambda: comm.all_reduce(result),
            "broadcast": lambda: comm.broadcast(result),
            "reduce": lambda: comm.reduce(result),
            "all-gather": lambda: comm.all_gather(source, out=result),
            "reduce-scatter": lambda: comm.reduce_scatter(source, out=result),
            "gather": lambda: comm.gather(source, out=whole),
            "scatter": lambda: comm.scatter(parts, out=result),
            "all-to-all": lambda: comm.all_to_all(source, out=result),
            "barrier": lambda: comm.barrier(),
            "send": lambda: comm.send(source, receiver),
            "recv": lambda: comm.recv(result, 0),
        }
        return calls[operands.call]


class GlooGroup:
    """Gloo's process group, without the cost of the `torch.distributed` functions around it.

    Gloo runs a call on one interface, and takes its interfaces in turn from call to call. So with
    several, the buffer is cut into a piece for each, and the pieces' calls run at the same time.
    """

    def __init__(
        self, store: Any, job_rank: int, order: tuple[int, ...], interfaces: Interfaces
    ) -> None:
        import torch.distributed as dist

        self.rank, self.size = order.index(job_rank), len(order)
        self.empty: Allocator = np.empty
        names = interfaces[job_rank]
        self._pieces = names.count(",") + 1
        own_keys = dist.PrefixStore(f"group {store.add(f'groups of {job_rank}', 1)}", store)
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=names):
            self._group = dist.ProcessGroupGloo(own_keys, self.rank, self.size)

    def barrier(self) -> None:
        self._group.barrier().wait()

    def bind(self, operands: Operands, in_place: bool) -> BoundCall:
        import torch

        if operands.call == "barrier":
            return self.barrier
        source, result = torch.from_numpy(operands.source), torch.from_numpy(operands.result)
        count = min(self._pieces, source.shape[-1])
        sources, results = source.tensor_split(count, -1), result.tensor_split(count, -1)
        # A piece of a buffer that has a row for each rank is strided, and goes through a copy.
        inputs, outputs = ([piece.contiguous() for piece in each] for each in (sources, results))
        copied_in = [pair for pair in zip(inputs, sources, strict=True) if pair[0] is not pair[1]]
        copied_out = [pair for pair in zip(results, outputs, strict=True) if pair[0] is not pair[1]]
        starters = [
            self._starter(operands, inputs[tag].view(-1), outputs[tag].view(-1), tag)
            for tag in range(count)
        ]

        def call() -> None:
            for target, piece in copied_in:
                target.copy_(piece)
            for work in [start() for start in starters]:
                work.wait()
            for target, piece in copied_out:
                target.copy_(piece)

        return call

    def _starter(self, operands: Operands, source: Any, result: Any, tag: int) -> Callable[[], Any]:
        """Return a function that starts the call. A message's `tag` picks its interface."""
        import torch.distributed as dist

        group, receiver = self._group, operands.receiver
        gather, scatter = dist.GatherOptions(), dist.ScatterOptions()
        gather.rootRank = scatter.rootRank = 0
        sources, results = (
            [list(x.chunk(self.size))] if self.rank == 0 else [] for x in (source, result)
        )
        calls: dict[str, BoundCall] = {
            "all-reduce": lambda: group.allreduce([result]),
            "broadcast": lambda: group.broadcast(result, 0),
            "reduce": lambda: group.reduce(result, 0),
            "all-gather": lambda: group._allgather_base(result, source),
            "reduce-scatter": lambda: group._reduce_scatter_base(result, source),
            "gather": lambda: group.gather(results, [source], gather),
            "scatter": lambda: group.scatter([result], sources, scatter),
            "all-to-all": lambda: group.alltoall_base(result, source, [], []),
            "send": lambda: group.send([source], receiver, tag),
            "recv": lambda: group.recv([result], 0, tag),
        }
        return calls[operands.call]


class MpiGroup:
    """An MPI communicator. Open MPI's ring serves only the reduce-scatter that takes counts."""

    def __init__(self, order: tuple[int, ...], job_rank: int, ring: bool = False) -> None:
        from mpi4py import MPI

        self.rank, self.size = order.index(job_rank), len(order)
        self.empty: Allocator = np.empty
        self._comm: Any = MPI.COMM_WORLD.Split(0, self.rank)
        self._in_place: Any = MPI.IN_PLACE
        self._ring = ring

    def barrier(self) -> None:
        self._comm.Barrier()

    def bind(self, operands: Operands, in_place: bool) -> BoundCall:
        comm, source, result = self._comm, operands.source, operands.result
        receiver, counts = operands.receiver, [operands.result.size] * self.size
        addend = self._in_place if in_place else source
        to_root = addend if self.rank == 0 else source
        parts, whole = (source, result) if self.rank == 0 else (None, None)
        calls: dict[str, BoundCall] = {
            "all-reduce": lambda: comm.Allreduce(addend, result),
            "broadcast": lambda: comm.Bcast(result),
            "reduce": lambda: comm.Reduce(to_root, whole),
            "all-gather": lambda: comm.Allgather(source, result),
            "reduce-scatter": lambda: comm.Reduce_scatter_block(source, result),
            "gather": lambda: comm.Gather(source, whole),
            "scatter": lambda: comm.Scatter(parts, result),
            "all-to-all": lambda: comm.Alltoall(source, result),
            "barrier": lambda: comm.Barrier(),
            "send": lambda: comm.Send(source, receiver),
            "recv": lambda: comm.Recv(result, 0),
        }
        if self._ring:
            calls["reduce-scatter"] = lambda: comm.Reduce_scatter(source, result, counts)
        return calls[operands.call]
