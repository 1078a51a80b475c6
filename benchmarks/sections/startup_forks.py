"""A rank of the start-up benchmark. It must not import allsum, since that may be part of the time.

Importing torch takes far longer than any start-up, so the rank does it once, and forks for each
sample. Both of torch's backends get a store that is already served, since a client that comes too
early backs off for long.
"""

import gc
import importlib
import multiprocessing
import os
import socket
import time
from typing import Any

# Each way to start, and whether allsum's modules are imported before the clock runs.
CASES = [("gloo", False), ("backend", True), ("numpy", True), ("backend", False), ("numpy", False)]

_MODULES = {"backend": "allsum.torch.backend", "numpy": "allsum.runtime.init"}
_HOST, _DEADLINE_S, _MARGIN_S = "127.0.0.1", 120, 0.05


def time_startups(rounds: int) -> list[list[float]]:
    """Return, for each round, the seconds of each case."""
    import torch

    torch.set_num_threads(1)
    store = _store("", serve=os.environ["RANK"] == "0")
    gc.freeze()  # Or a collection in a child would copy all of torch's objects.
    samples = [[_sample(store, f"{n} {case}", *case) for case in CASES] for n in range(rounds)]
    _greatest(store, "finished", 0)
    time.sleep(1)  # Rank 0 serves the store until the others have had their answers.
    return samples


def _store(prefix: str, serve: bool = False) -> Any:
    import torch.distributed as dist

    port = int(os.environ["MASTER_PORT"])
    return dist.PrefixStore(prefix, dist.TCPStore(_HOST, port, None, serve, wait_for_workers=False))


def _greatest(store: Any, key: str, value: float) -> float:
    """Wait for every rank, without using the processor, and return the greatest value."""
    store.append(key, f"{value} ")
    if store.add(f"{key} count", 1) == int(os.environ["WORLD_SIZE"]):
        store.set(f"{key} all", store.get(key))
    return max(map(float, store.get(f"{key} all").split()))


def _sample(store: Any, name: str, way: str, imported: bool) -> float:
    context = multiprocessing.get_context("fork")
    with socket.create_server((_HOST, 0)) as placeholder:
        own_port = placeholder.getsockname()[1]
    port = int(_greatest(store, f"{name} port", own_port))
    seconds = context.Value("d")
    child = context.Process(target=_time_in_child, args=(name, way, imported, port, seconds))
    child.start()
    child.join(_DEADLINE_S)
    if child.exitcode != 0:
        child.kill()
        raise RuntimeError(f"a start-up with {way} failed, or took over {_DEADLINE_S} s")
    return seconds.value


def _time_in_child(name: str, way: str, imported: bool, port: int, seconds: Any) -> None:
    if imported:
        importlib.import_module(_MODULES[way])
        importlib.import_module("allsum.runtime.bootstrap.startup")
    store = _store(f"{name} clock")
    start = _greatest(store, "ready", time.monotonic()) + _MARGIN_S
    time.sleep(max(0, start - time.monotonic()))
    _job = _connect(name, way, port)  # Leaving would take a core from ranks that are still timed.
    seconds.value = _greatest(store, "done", time.monotonic()) - start
    os._exit(0)


def _connect(name: str, way: str, port: int) -> object:
    """Join a job and make an all-reduce. Return what keeps this rank in the job."""
    import numpy as np
    import torch
    import torch.distributed as dist

    x, rank, size = np.ones(1), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if way == "numpy":
        import allsum

        job = allsum.init(rank=rank, size=size, address=(_HOST, port))
        job.all_reduce(x)
    else:
        job = _store(name)
        backend = "gloo" if way == "gloo" else "allsum"
        dist.init_process_group(backend, store=job, rank=rank, world_size=size)
        dist.all_reduce(torch.from_numpy(x))
    assert x[0] == size, "wrong sum"
    return job
