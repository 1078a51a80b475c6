"""Host copies of the tensors that the core cannot address: those on a GPU, and lazy views.

The order on a GPU rests on two waits by the host. The first, before the call starts, is for the
caller's stream: the inputs have then arrived, and earlier kernels have let go of the outputs. The
second is for the copies back, which use a stream of their own so as not to queue behind whatever
the caller has launched since. After it every stream may read the results, and the allocator may
reuse any of the memory, so no event or `record_stream` is needed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from allsum.torch.errors import InputError
from allsum.torch.tensors import Buffer, Side, locate, overwrite, require_dense


class Staging:
    """The buffers of one torch call. `admit` may refuse a device that is not the CPU."""

    __slots__ = ("_admit", "_returns", "devices")

    def __init__(self, admit: Callable[[torch.device], None]) -> None:
        self._admit = admit
        self._returns: list[tuple[Tensor, Tensor]] = []
        self.devices: list[torch.device] = []

    def place(self, side: Side, *, read: bool, written: bool) -> Buffer | list[Buffer] | None:
        """Return the core's view of one side of a call, staging what needs it."""
        if side is None:
            return None
        if isinstance(side, list):
            return [locate(part) or self._stage(part, read, written) for part in side]
        return locate(side) or self._stage(side, read, written)

    def await_inputs(self) -> None:
        """Call after the last `place`, on the same thread, before the core touches a buffer."""
        for device in self.devices:
            torch.get_device_module(device).current_stream(device).synchronize()

    @property
    def has_outputs(self) -> bool:
        """Whether `copy_back` has anything to do."""
        return bool(self._returns)

    def copy_back(self) -> None:
        """Give the results to the user's tensors. Any thread may call it."""
        for tensor, host in self._returns:
            if tensor.is_cpu:
                overwrite(tensor, host)
        for device in self.devices:
            module = torch.get_device_module(device)
            stream = module.Stream(device)
            with module.stream(stream):
                for tensor, host in self._returns:
                    if tensor.device == device:
                        overwrite(tensor, host, non_blocking=True)
            stream.synchronize()
        self._returns.clear()

    def _stage(self, tensor: Tensor, read: bool, written: bool) -> Buffer:
        require_dense(tensor)
        remote = not tensor.is_cpu
        if remote and tensor.device not in self.devices:
            self._admit(tensor.device)
            self.devices.append(tensor.device)
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=remote)
        buffer = locate(host)
        if buffer is None:
            raise InputError("a call cannot be made under a mode that fakes or wraps new tensors")
        if read:
            # A lazy conjugate or negation might be applied on the host, before its data came.
            host.copy_(tensor.detach().resolve_conj().resolve_neg(), non_blocking=remote)
        if written:
            self._returns.append((tensor, host))
        return buffer
