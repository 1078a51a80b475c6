"""Detects uses of `ShuffleExchange` that would otherwise train wrongly without an error."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from allsum.torch import compat
from allsum.torch.errors import InputError
from allsum.torch.shuffle.replica import instances_of

_DDP = nn.parallel.DistributedDataParallel
# Every live DDP or FSDP module. A module does not know what has wrapped it since.
_parallel_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@nn.modules.module.register_module_module_registration_hook  # type: ignore[untyped-decorator]
def _note_wrapper(parent: nn.Module, name: str, _child: nn.Module) -> None:
    if isinstance(parent, _DDP) or name == compat.FSDP_CHILD:
        _parallel_wrappers.add(parent)


_parallel_wrappers.update(instances_of(_DDP))  # Those made before this module was imported.


def check_optimizer(optimizer: Any) -> None:
    """Refuse an optimiser that communicates by itself, such as `ZeroRedundancyOptimizer`."""
    if any(kind.__module__.startswith("torch.distributed.") for kind in type(optimizer).__mro__):
        raise InputError(
            f"ShuffleExchange cannot wrap a {type(optimizer).__name__}, which exchanges "
            "parameters by itself. Wrap a plain optimiser, such as torch.optim.AdamW."
        )


def check_not_wrapped(parameters: Sequence[Tensor]) -> None:
    """Refuse parameters that a DDP or FSDP module holds, whenever that was made."""
    if _find_wrapper(parameters):
        gc.collect()  # It may be garbage already.
        if name := _find_wrapper(parameters):
            raise InputError(
                f"ShuffleExchange takes the place of {name}, but a {name} holds its parameters. "
                "Do not wrap the model in it, or delete that wrapper. If a framework such as "
                "Trainer does the wrapping, pass it the plain optimiser instead."
            )


def _find_wrapper(parameters: Sequence[Tensor]) -> str | None:
    for wrapper in _parallel_wrappers:
        if not set(parameters).isdisjoint(wrapper.parameters()):
            return type(wrapper).__name__
    return None


def check_models(models: Iterable[nn.Module]) -> None:
    """Refuse what is not a module, or is sharded."""
    for model in models:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        # A copied or unpickled wrapper never registered its module.
        _parallel_wrappers.update(each for each in model.modules() if isinstance(each, _DDP))
        if any(map(compat.is_managed_by_fsdp, model.modules())):
            raise InputError(
                "ShuffleExchange needs a whole copy of the model on each rank, but FSDP shards "
                "this one. Use either FSDP or ShuffleExchange."
            )


def check_tensors(tensors: Iterable[Tensor]) -> None:
    """Refuse tensors that cannot be copied whole."""
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise InputError("a lazy module has no values yet; run it once before it is wrapped")
        if tensor.is_meta or tensor.layout != torch.strided or compat.is_shard(tensor):
            raise InputError(
                "ShuffleExchange needs a whole, dense copy of the model on each rank, not a "
                f"{type(tensor).__name__} with layout {tensor.layout} on {tensor.device}. "
                "Do not shard the model, as FSDP and tensor parallelism do."
            )


def check_not_unscaled(optimizer: Any, scalers: Iterable[Any]) -> None:
    """Refuse gradients that were unscaled through the wrapped optimiser, and so would be twice."""
    if any(compat.has_unscaled(each, optimizer) for each in scalers):
        raise InputError(
            "GradScaler.unscale_() was given the optimiser inside a ShuffleExchange, so the "
            "gradients would be unscaled twice. Pass the ShuffleExchange to unscale_() too."
        )


class StepGuard:
    """Sees that the wrapped optimiser steps only through the wrapper, and counts skipped steps.

    A step was skipped if a backward pass replaces gradients that no step has used. The hooks go
    when the guard does.
    """

    # The optimisers inside a step. It is shared, because one may have two wrappers.
    _stepping: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.skipped = 0  # Since the last step.
        self._unused: object = None  # The watched parameter's gradient, until a step uses it.
        self._hooks = [optimizer.register_step_pre_hook(self._refuse_direct_step)]
        weakref.finalize(self, _remove, self._hooks)

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Follow the gradient of the last parameter, which nearly every backward pass reaches."""
        _remove(self._hooks[1:])
        guard = weakref.proxy(self)
        self._hooks[1:] = [
            each.register_post_accumulate_grad_hook(lambda owner: guard._after_backward(owner.grad))
            for each in parameters[-1:]
        ]

    def after_zero_grad(self) -> None:
        """Note that the gradients are gone, even if their tensors stay."""
        if self._unused is not None:
            self._unused = object()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Let the wrapped optimiser step. Its closure may discard gradients freely."""
        self._stepping.add(self._optimizer)
        try:
            yield
        finally:
            self._stepping.discard(self._optimizer)
            self.skipped, self._unused = 0, None

    def _after_backward(self, gradient: Tensor) -> None:
        # torch accumulates in place, unless a gradient is sparse or part of a graph.
        in_place = not (gradient.is_sparse or gradient.requires_grad)
        if self._optimizer not in self._stepping and in_place:
            self.skipped += self._unused is not None and self._unused is not gradient
            self._unused = gradient

    @classmethod
    def _refuse_direct_step(cls, optimizer: Any, *_: object) -> None:
        # The wrapper shares its optimiser's hooks, and passes itself to them.
        if cls._stepping.isdisjoint([optimizer, getattr(optimizer, "optimizer", optimizer)]):
            raise InputError(
                f"step() was called on the {type(optimizer).__name__} inside a ShuffleExchange, so "
                "the ranks would exchange nothing. Call it on the ShuffleExchange, and pass that "
                "to GradScaler.step()."
            )


def _remove(hooks: Iterable[Any]) -> None:
    for hook in hooks:
        hook.remove()
