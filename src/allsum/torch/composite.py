"""All-reduces that are more than one call on one tensor: sparse ones, and lists of tensors."""

from typing import Any

import torch
from torch import Tensor

from allsum.runtime.codes import ALL_GATHER, ALL_REDUCE
from allsum.torch import compat
from allsum.torch.channel import Channel, Request
from allsum.torch.errors import InputError
from allsum.torch.options import AVG, OPS, SUM, Options, reduction
from allsum.torch.tensors import overwrite, require_dense
from allsum.torch.work import Work

# Below this mean size, copying tensors into one costs less than a call for each.
_FUSE_BYTES = 64 << 10


def all_reduce_sparse(channel: Channel, tensor: Tensor, opts: Any) -> Work:
    """Gather every rank's entries, and add them up in the order of the ranks.

    The ranks first exchange their counts, and even an asynchronous call waits for that: made later,
    the calls that need the counts would lose their place in the group's order.
    """
    op, size = OPS.get(hash(opts.reduceOp)), channel.comm.size
    if op != SUM and not (op == AVG and (tensor.is_floating_point() or tensor.is_complex())):
        raise InputError(
            "all_reduce: a sparse tensor takes ReduceOp.SUM, or AVG if it is of floats"
        )
    if compat.is_dry_run([tensor]):
        return channel.submit([], [tensor], opts)
    own = tensor.detach().coalesce()
    own_indices, own_values = own.indices(), own.values()
    label = (
        f"a sparse {'sum' if op == SUM else 'avg'} over {own.sparse_dim()} axes of "
        f"{list(own.shape)} {own.dtype}"
    )
    count = torch.tensor([len(own_values)], device="cpu")
    counts = count.new_empty(size)
    request = Request(ALL_GATHER, count, counts, label=label)
    channel.submit([request], [], Options(opts.timeout)).wait()

    lengths = counts.tolist()
    indices = own_indices.new_empty(own.sparse_dim(), sum(lengths))
    values = own_values.new_empty(sum(lengths), *own_values.shape[1:])

    def add_up() -> None:
        whole = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
        total = whole.coalesce()
        overwrite(tensor, total / size if op == AVG else total)
        if not tensor.is_cpu:  # Whichever thread this is, any stream may read the result next.
            torch.get_device_module(tensor.device).current_stream(tensor.device).synchronize()

    requests = [
        Request(ALL_GATHER, own_indices, list(indices.split(lengths, dim=1))),
        Request(ALL_GATHER, own_values, list(values.split(lengths))),
    ]
    return channel.submit(requests, [tensor], opts, add_up)


def all_reduce_many(channel: Channel, tensors: list[Tensor], opts: Any) -> Work:
    """All-reduce each tensor in place."""
    if compat.is_dry_run(tensors):
        return channel.submit([], tensors, opts)
    for tensor in tensors:
        require_dense(tensor)
    fuse = (
        len(tensors) > 1
        and all(tensor.is_cpu and tensor.dtype == tensors[0].dtype for tensor in tensors)
        and sum(tensor.nbytes for tensor in tensors) <= _FUSE_BYTES * len(tensors)
    )
    if not fuse:
        return channel.submit([_in_place(tensor, opts) for tensor in tensors], tensors, opts)
    lengths = [tensor.numel() for tensor in tensors]
    fused = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])

    def share_out() -> None:
        for tensor, part in zip(tensors, fused.split(lengths), strict=True):
            overwrite(tensor, part.view(tensor.shape))

    # The hash makes lists that differ, but are equally long in all, a mismatch.
    label = f"{len(lengths)} {fused.dtype} tensors, lengths hashed to {hash(tuple(lengths)):x}"
    return channel.submit([_in_place(fused, opts, label)], tensors, opts, share_out)


def _in_place(tensor: Tensor, opts: Any, label: str = "") -> Request:
    op, source = reduction(opts, tensor)
    return Request(ALL_REDUCE, source, tensor, op, label=label)
