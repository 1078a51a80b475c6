"""Keeps the server of torch's key-value store from one default group to the next."""

import threading
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from allsum.runtime.bootstrap import torch_store
from allsum.torch import compat

_LINGER_S = 10.0
_REUSES, _NAMES_PER_JOB = "allsum/reuses", 1_000_000

_lingering: list[tuple[Any, threading.Timer]] = []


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
        if compat.can_list_keys(server):
            for key in server.list_keys():
                if key.lstrip("/").startswith("default_pg/"):
                    server.delete_key(key.lstrip("/"))
        else:
            store.add(_REUSES, 1)
    stop_serving()


def avoid_old_keys(store: Any) -> None:
    """On every rank, once connected: where old keys could not be deleted, use new group names."""
    if not compat.can_list_keys(store):
        with suppress(RuntimeError):  # Rank 0 may have finished already.
            compat.skip_group_names(store.add(_REUSES, 0) * _NAMES_PER_JOB)


def stop_serving() -> None:
    """Let go of a kept server, which frees its port unless something else uses it."""
    for _, timer in list(_lingering):
        timer.cancel()
    _lingering.clear()


torch_store.before_listening.append(stop_serving)


def _tcp_store_under(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None
