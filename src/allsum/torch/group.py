"""The process group: torch's calls, in the forms in which torch makes them.

torch passes a list with one entry where a call takes one tensor, and options. Overriding a method
hides the base class's short forms, such as `allreduce(tensor, op)`, so each takes those too.
"""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from _allsum_torch import NAME
from allsum import _core, errors
from allsum.runtime.codes import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    GATHER,
    RECV,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
)
from allsum.torch import composite
from allsum.torch.channel import Channel, Request
from allsum.torch.errors import InputError, translate
from allsum.torch.options import Options, complete, reduction
from allsum.torch.tensors import Side, cut_evenly, cut_rows, only
from allsum.torch.work import Work

Timeout = timedelta | None
_PLAIN = Options()


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What `init_process_group("allsum")` and `new_group` make. Any thread may use it."""

    # torch asks these of whatever `_get_backend` returns.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(
        self, channel: Channel, store: Any, on_shutdown: Callable[[], None] | None = None
    ) -> None:
        self._rank, self._size = channel.comm.rank, channel.comm.size
        super().__init__(self._rank, self._size)
        self.channel, self._store, self._on_shutdown = channel, store, on_shutdown
        self._name = self._description = ""
        weakref.finalize(self, channel.abandon)  # At exit too.

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Timeout = None, *, op: Any = None
    ) -> Work:
        tensor, opts = _one("all_reduce", tensors), complete(opts, timeout, op)
        if tensor.is_sparse:
            return composite.all_reduce_sparse(self.channel, tensor, opts)
        code, source = reduction(opts, tensor)
        return self.channel.call(ALL_REDUCE, source, tensor, [tensor], opts, code)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        return composite.all_reduce_many(self.channel, list(tensors), complete(opts))

    def broadcast(
        self, tensors: Any, opts: Any = None, timeout: Timeout = None, *, root: int = 0
    ) -> Work:
        tensor, opts = _one("broadcast", tensors), complete(opts, timeout, root=root)
        root = opts.rootRank
        source = tensor if root == self._rank else None
        return self.channel.call(BROADCAST, source, tensor, [tensor], opts, root=root)

    def reduce(
        self,
        tensors: Any,
        opts: Any = None,
        op: Any = None,
        timeout: Timeout = None,
        *,
        root: int = 0,
    ) -> Work:
        tensor, opts = _one("reduce", tensors), complete(opts, timeout, op, root)
        root, (code, source) = opts.rootRank, reduction(opts, tensor)
        target = tensor if root == self._rank else None
        return self.channel.call(REDUCE, source, target, [tensor], opts, code, root)

    def allgather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Timeout = None
    ) -> Work:
        input, parts = _one("all_gather", inputs), self._parts("all_gather", outputs)
        return self.channel.call(ALL_GATHER, input, parts, parts, complete(opts, timeout))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        parts = cut_evenly("all_gather", output, input, self._size)
        return self.channel.call(ALL_GATHER, input, parts, [output], complete(opts))

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        requests = [
            Request(ALL_GATHER, input, cut_evenly("all_gather", output, input, self._size))
            for output, input in _pairs("all_gather", outputs, inputs)
        ]
        return self.channel.submit(requests, list(outputs), complete(opts))

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        if len(outputs) != self._size or any(len(row) != len(inputs) for row in outputs):
            raise InputError(
                f"all_gather_coalesced: the output must be {self._size} lists, one for each rank, "
                f"of {len(inputs)} tensors each, not lists of {[len(row) for row in outputs]}"
            )
        requests = [
            Request(ALL_GATHER, tensor, [row[index] for row in outputs])
            for index, tensor in enumerate(inputs)
        ]
        flat = [tensor for row in outputs for tensor in row]
        return self.channel.submit(requests, flat, complete(opts))

    def reduce_scatter(
        self,
        outputs: Any,
        inputs: Any,
        opts: Any = None,
        timeout: Timeout = None,
        *,
        op: Any = None,
    ) -> Work:
        output, opts = _one("reduce_scatter", outputs), complete(opts, timeout, op)
        code, source = reduction(opts, self._parts("reduce_scatter", inputs))
        return self.channel.call(REDUCE_SCATTER, source, output, [output], opts, code)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        opts = complete(opts)
        code, source = reduction(opts, cut_evenly("reduce_scatter", input, output, self._size))
        return self.channel.call(REDUCE_SCATTER, source, output, [output], opts, code)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        opts, requests = complete(opts), []
        for output, input in _pairs("reduce_scatter", outputs, inputs):
            code, source = reduction(opts, cut_evenly("reduce_scatter", input, output, self._size))
            requests.append(Request(REDUCE_SCATTER, source, output, code))
        return self.channel.submit(requests, list(outputs), opts)

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Timeout = None, *, root: int = 0
    ) -> Work:
        input, opts = _one("gather", inputs), complete(opts, timeout, root=root)
        parts = self._parts("gather", outputs) if opts.rootRank == self._rank else None
        return self.channel.call(GATHER, input, parts, parts or [], opts, root=opts.rootRank)

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Timeout = None, *, root: int = 0
    ) -> Work:
        output, opts = _one("scatter", outputs), complete(opts, timeout, root=root)
        parts = self._parts("scatter", inputs) if opts.rootRank == self._rank else None
        return self.channel.call(SCATTER, parts, output, [output], opts, root=opts.rootRank)

    def alltoall(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Timeout = None
    ) -> Work:
        source, target = self._parts("all_to_all", inputs), self._parts("all_to_all", outputs)
        return self._exchange(source, target, target, complete(opts, timeout))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Work:
        source = cut_rows("all_to_all_single", input, list(input_split_sizes), self._size)
        target = cut_rows("all_to_all_single", output, list(output_split_sizes), self._size)
        return self._exchange(source, target, [output], complete(opts, timeout))

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        tensor = _one("send", tensors)
        return self.channel.call(SEND, tensor, None, [tensor], _PLAIN, root=dstRank, tag=tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Work:
        if srcRank < 0:
            raise InputError(f"recv: there is no rank {srcRank}; pass None to receive from any")
        return self._receive(_one("recv", tensors), srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._receive(_one("recv", tensors), -1, tag)

    def barrier(self, opts: Any = None, timeout: Timeout = None) -> Work:
        return self.channel.call(BARRIER, None, None, [], complete(opts, timeout))

    def monitored_barrier(self, timeout: Timeout = None, wait_all_ranks: bool = False) -> None:
        """Wait for all ranks. Like any call that times out, it names all that are missing."""
        self.barrier(timeout=timeout).wait()

    # The names that older callers use.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def abort(self) -> None:
        """End this rank's calls at once, from any thread. Every rank raises `PeerError`."""
        self.channel.comm.abort()

    def shutdown(self) -> None:
        """Finish pending calls and leave. `destroy_process_group` calls it."""
        self.channel.close()
        if self._on_shutdown:
            self._on_shutdown()
        self._store = self._on_shutdown = None

    def set_timeout(self, timeout: timedelta) -> None:
        """Limit the calls that are made from now on."""
        try:
            self.channel.comm.timeout = timeout.total_seconds()
        except errors.Error as error:
            raise translate(error) from None

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        """Where torch should put the tensors that it makes for us. A GPU's would only be staged."""
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Self:
        """torch's `Backend` cannot be subclassed, and `device_id=` needs an answer."""
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self.channel.begin_batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.channel.end_batch()

    def _get_sequence_number_for_group(self) -> int:
        return self.channel.comm.completed_calls

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _parts(self, call: str, tensors: Any) -> list[Tensor]:
        """Return a tensor for each rank, from a list of them or a list of one such list."""
        parts = list(
            only(call, tensors) if tensors and not torch.is_tensor(tensors[0]) else tensors
        )
        if len(parts) != self._size:
            raise InputError(
                f"{call} needs a tensor for each of the {self._size} ranks, not {len(parts)}"
            )
        return parts

    def _exchange(self, source: Side, target: Side, outputs: list[Tensor], opts: Any) -> Work:
        # Always uneven: a rank whose own parts are equal cannot know that the others' are.
        return self.channel.call(ALL_TO_ALL, source, target, outputs, opts, flags=_core.UNEVEN)

    def _receive(self, tensor: Tensor, source: int, tag: int) -> Work:
        return self.channel.call(RECV, None, tensor, [tensor], _PLAIN, root=source, tag=tag)


def _one(call: str, tensors: Any) -> Tensor:
    if type(tensors) is list and len(tensors) == 1:  # Asking `isinstance` of Tensor is slow.
        return tensors[0]
    return tensors if isinstance(tensors, Tensor) else only(call, tensors)


def _pairs(
    call: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise InputError(f"{call}: there are {len(inputs)} inputs, but {len(outputs)} outputs")
    return list(zip(outputs, inputs, strict=True))
