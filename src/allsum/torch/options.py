"""Reads the options of torch's calls."""

import operator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allsum.torch.errors import InputError
from allsum.torch.tensors import Operand, require_dense

_NAMES = {"PRODUCT": "prod"} | {
    name: name.lower() for name in ("SUM", "AVG", "MIN", "MAX", "BAND", "BOR", "BXOR")
}
# By hash, which is the op's number: a `ReduceOp` is not equal to its kind in a dict, and reading
# its `.op` takes longer than the rest of a small call.
OPS = {hash(getattr(dist.ReduceOp, name)): ours for name, ours in _NAMES.items()}


class DefaultOptions:
    """Takes the place of torch's options in a short form such as `group.allreduce(tensor, op)`."""

    asyncOp, timeout = True, timedelta(0)

    def __init__(self, timeout: timedelta | None = None, op: Any = None, root: int = 0) -> None:
        self.timeout = timeout or DefaultOptions.timeout
        self.reduceOp = dist.ReduceOp.SUM if op is None else op
        self.rootRank = root


def options_of(
    given: Any, timeout: timedelta | None = None, op: Any = None, root: int | None = None
) -> Any:
    """Return options. `given` is torch's, or else what a short form takes first.

    That is the root where the call has a `root`, and otherwise an op or a time-out.
    """
    if hasattr(type(given), "timeout"):  # On the object, torch would build a timedelta.
        return given
    if root is not None:
        return DefaultOptions(timeout, op, operator.index(root if given is None else given))
    if isinstance(given, timedelta):
        return DefaultOptions(given)
    return DefaultOptions(timeout, op if given is None else given)


def reduction(opts: Any, source: Operand) -> tuple[str, Operand]:
    """Return the op's name and what to reduce, which for PREMUL_SUM is a scaled copy."""
    op = opts.reduceOp
    if (name := OPS.get(hash(op))) is not None:
        return name, source
    kind = getattr(op, "op", op)
    if kind != dist.ReduceOp.PREMUL_SUM or kind is op:
        raise InputError(
            f"unknown op {kind!r}; choose from {', '.join(_NAMES)} and PREMUL_SUM(factor)"
        )
    factor = op.__getstate__()[1]
    if isinstance(source, list):
        return "sum", [_scaled(part, factor) for part in source]
    return "sum", _scaled(source, factor)


def _scaled(tensor: Tensor, factor: Tensor | float) -> Tensor:
    require_dense(tensor)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise InputError(f"PREMUL_SUM is not defined for {tensor.dtype}")
    if isinstance(factor, Tensor):
        factor = factor.reshape(())
    with torch.no_grad():
        return (tensor * factor).to(tensor.dtype).contiguous()
