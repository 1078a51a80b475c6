"""torch's key-value store as a place to find rank 0."""

import threading
from typing import Any

import torch.distributed as dist

from allsum.errors import PeerError
from allsum.runtime.launchers import Address

_LINGER_S = 10.0

_lingering: dict[int, tuple[Any, threading.Timer]] = {}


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


def keep_serving(store: Any) -> None:
    """Keep a TCP store's server for a moment after its group is destroyed.

    A rank that is quick to initialise again connects to the old server, and would fail when that
    went away. While it lives, torch gives it to the next group on its port instead of a new one.
    """
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return
    timer = threading.Timer(_LINGER_S, _lingering.pop, (store.port, None))
    timer.name, timer.daemon = "allsum store", True
    for _, earlier in _lingering.values():
        earlier.cancel()
    _lingering.clear()
    _lingering[store.port] = store, timer
    timer.start()
