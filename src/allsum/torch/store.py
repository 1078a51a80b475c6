"""torch's key-value store as a place to find rank 0."""

from typing import Any

import torch.distributed as dist

from allsum.errors import PeerError
from allsum.runtime.launchers import Address


class TorchStore:
    """Adapts a `torch.distributed.Store`."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def poll(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None


def borrow_store(master: Address) -> TorchStore:
    """Return the default group's store, or else that of torchrun's agent at `master`."""
    try:
        if dist.is_initialized():
            store = dist.distributed_c10d._get_default_store()
        else:
            store = dist.TCPStore(*master, is_master=False)
    except RuntimeError as error:
        raise PeerError(
            f"torchrun's store at {master[0]}:{master[1]} failed: {error}", [0]
        ) from error
    return TorchStore(dist.PrefixStore("allsum.init", store))
