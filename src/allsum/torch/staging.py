"""CPU copies of the tensors that the core cannot address: those on a GPU, and lazy views.

The order on a GPU rests on two waits by the host. The first, before the call starts, is for the
caller's stream: the inputs have then arrived, and earlier kernels have let go of the outputs. The
second is for the copies back, which use a stream of their own so as not to queue behind whatever
the caller has launched since. After it every stream may read the results, and the allocator may
reuse any of the memory, so no event or `record_stream` is needed.
"""

import torch
from torch import Tensor

from allsum.torch.errors import InputError
from allsum.torch.tensors import Buffer, Operand, locate, overwrite, require_dense

DEVICE_TYPES = {"cuda"}  # Those that can be staged.


class Staging:
    """The buffers of one torch call."""

    __slots__ = ("_outputs", "devices")

    def __init__(self) -> None:
        self._outputs: list[tuple[Tensor, Tensor]] = []
        self.devices: list[torch.device] = []

    def place(self, side: Operand, *, read: bool, written: bool) -> Buffer | list[Buffer] | None:
        """Return the core's view of one side of a call, staging what needs it."""
        if side is None:
            return None
        if isinstance(side, list):
            return [locate(part) or self._stage(part, read, written) for part in side]
        return locate(side) or self._stage(side, read, written)

    def wait_for_inputs(self) -> None:
        """Call after the last `place`, on the same thread, before the core touches a buffer."""
        for device in self.devices:
            torch.get_device_module(device).current_stream(device).synchronize()

    @property
    def has_outputs(self) -> bool:
        """Whether `copy_back` has anything to do."""
        return bool(self._outputs)

    def copy_back(self) -> None:
        """Give the results to the user's tensors. Any thread may call it."""
        for tensor, host in self._outputs:
            if tensor.is_cpu:
                overwrite(tensor, host)
        for device in self.devices:
            module = torch.get_device_module(device)
            stream = module.Stream(device)
            with module.stream(stream):
                for tensor, host in self._outputs:
                    if tensor.device == device:
                        overwrite(tensor, host, non_blocking=True)
            stream.synchronize()
        self._outputs.clear()

    def _stage(self, tensor: Tensor, read: bool, written: bool) -> Buffer:
        require_dense(tensor)
        on_device = not tensor.is_cpu
        if on_device and tensor.device not in self.devices:
            if tensor.device.type not in DEVICE_TYPES:
                raise InputError(
                    f"allsum takes tensors on the CPU or on a CUDA device, not on {tensor.device}"
                )
            self.devices.append(tensor.device)
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=on_device)
        buffer = locate(host)
        if buffer is None:
            raise InputError(
                "a tensor must be copied for this call, but the active torch mode wraps new "
                "tensors. Make the call outside that mode."
            )
        if read:
            # A lazy conjugate or negation might be applied on the host, before its data came.
            host.copy_(tensor.detach().resolve_conj().resolve_neg(), non_blocking=on_device)
        if written:
            self._outputs.append((tensor, host))
        return buffer
