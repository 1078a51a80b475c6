"""Parameters that are averaged in one call. By itself, a bucket does plain parameter averaging."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

import torch
from torch import Tensor

from allsum.runtime.arrays import Array

# The mean of equal numbers is within this many roundings of them.
_ROUNDINGS = 4


def working_type(tensor: Tensor) -> torch.dtype:
    """Return the type in which a tensor is averaged: its own, or 32 bits if that is wider."""
    return torch.promote_types(tensor.dtype, torch.float32)


def batches(
    tensors: Iterable[Tensor], size_bytes: int, type_of: Callable[[Tensor], torch.dtype]
) -> Iterator[list[Tensor]]:
    """Sort tensors into lists of one type and device, closing each when it has `size_bytes`."""
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = type_of(tensor), tensor.device
        batch, filled = filling.pop(kind, ([], 0))
        batch.append(tensor)
        filled += tensor.numel() * kind[0].itemsize
        if filled >= size_bytes:
            yield batch
        else:
            filling[kind] = batch, filled
    yield from (batch for batch, _ in filling.values())


class Bucket:
    """The message holds the parameters, flat and real, then `extra_size` numbers."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        first = parameters[0]
        self._complex = first.is_complex()
        sizes = (each.numel() * (2 if self._complex else 1) for each in parameters)
        self.starts = list(accumulate(sizes, initial=0))
        self.size = self.starts[-1]
        dtype = working_type(first).to_real()
        self._message = torch.zeros(self.size + self.extra_size, dtype=dtype, device=first.device)
        self._on_host = self._message.cpu()  # The same tensor, unless that is on a device.
        self.values, self.extra = self._message[: self.size], self._message[self.size :]
        self._values = self.views(self.values)
        self.idle = [False] * len(parameters)

    @property
    def extra_size(self) -> int:
        """How many numbers are averaged beside the parameters."""
        return 0

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each parameter's part of a flat tensor, in its shape."""
        whole = torch.view_as_complex(flat.view(-1, 2)) if self._complex else flat
        parts = whole.split([each.numel() for each in self.parameters])
        return [part.view(each.shape) for part, each in zip(parts, self.parameters, strict=True)]

    def pack(self) -> Array:
        """Return the message, to be averaged in place."""
        torch._foreach_copy_(self._values, self.parameters)
        self.before_average()
        self._on_host.copy_(self._message)
        message: Array = self._on_host.numpy()
        return message

    def unpack(self) -> None:
        """Give the parameters their averages."""
        self._message.copy_(self._on_host)
        self.after_average()
        for parameter, mean, idle in zip(self.parameters, self._values, self.idle, strict=True):
            if idle:  # Rounding must not change one that no rank trains.
                own = parameter.to(mean.dtype)
                rounding = _ROUNDINGS * torch.finfo(mean.dtype).eps
                mean.copy_(torch.where(mean.isclose(own, rounding, 0.0), own, mean))
        torch._foreach_copy_(self.parameters, self._values)

    def before_average(self) -> None:
        """Finish the message, whose `values` hold the parameters."""
        self.idle = [parameter.grad is None for parameter in self.parameters]

    def after_average(self) -> None:
        """Update any state from the message, which now holds the group's means."""
