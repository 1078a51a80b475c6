"""torch's key-value store: a place to find rank 0, and its life from one group to the next."""

import threading
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from allsum.errors import PeerError
from allsum.runtime.bootstrap.launchers import Address
from allsum.torch import compat

_LINGER_S = 10.0

_lingering: list[tuple[Any, threading.Timer]] = []


class TorchStore:
    """Adapts a `torch.distributed.Store`."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def poll(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def close(self) -> None:
        """Let go of the store. Start-up's garbage would keep it, and its port, until collected."""
        self._store = None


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
    """On rank 0, keep a TCP store's server for a moment after the default group is destroyed.

    A rank that is quick to initialise again connects to the old server, and would fail when that
    went away. While it lives, torch gives it to the next group on its port instead of a new one.
    """
    if server := _tcp_store_under(store):
        stop_serving()
        timer = threading.Timer(_LINGER_S, _lingering.clear)
        timer.name, timer.daemon = "allsum store", True
        _lingering.append((server, timer))
        with suppress(RuntimeError):  # If Python is exiting, no thread can start or is needed.
            timer.start()


def take_over(store: Any) -> None:
    """On rank 0, before a new default group connects, delete the keys of the last one.

    torch numbers groups from zero again, so a Gloo subgroup would read its predecessor's addresses.
    """
    server, ports = _tcp_store_under(store), [kept.port for kept, _ in list(_lingering)]
    if server and server.port in ports:
        for key in compat.store_keys(server):
            if key.lstrip("/").startswith("default_pg/"):
                server.delete_key(key.lstrip("/"))
    stop_serving()


def stop_serving() -> None:
    """Let go of a kept server, which frees its port unless something else uses it."""
    for _, timer in list(_lingering):
        timer.cancel()
    _lingering.clear()


def _tcp_store_under(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None
