"""Times start-ups, and prints their medians as JSON: `python startup_forks.py RANKS ROUNDS`.

Importing torch takes far longer than any start-up, so it is done once, and each sample's ranks are
forked. This is a script of its own as it must not have imported allsum. Both of torch's backends
get a store that is already served, since a client that comes too early backs off for long.
"""

import gc
import importlib
import json
import multiprocessing
import os
import socket
import statistics
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
import torch
import torch.distributed as dist

_HOST, _DEADLINE_S = "127.0.0.1", 60
# Each way to start, and whether allsum's modules are imported before the clock runs.
_CASES = [("gloo", False), ("backend", True), ("numpy", True), ("backend", False), ("numpy", False)]
_MODULES = {"backend": "allsum.torch.backend", "numpy": "allsum.start"}


def _serve_store(port: int, report: Connection) -> None:
    store = dist.TCPStore(_HOST, port, is_master=True, wait_for_workers=False)
    report.send(store.port)
    time.sleep(_DEADLINE_S)


def _meet(way: str, rank: int, ranks: int, port: int) -> object:
    """Return what must be kept for this rank to stay in the job."""
    x = np.ones(1)
    if way == "numpy":
        import allsum

        job = allsum.init(rank=rank, size=ranks, address=(_HOST, port))
        job.all_reduce(x)
    else:
        job = dist.TCPStore(_HOST, port)
        backend = "gloo" if way == "gloo" else "allsum"
        dist.init_process_group(backend, store=job, rank=rank, world_size=ranks)
        dist.all_reduce(torch.from_numpy(x))
    assert x[0] == ranks, "wrong sum"
    return job


def _be_rank(meeting: tuple, imported: bool, gate: int, report: Connection) -> None:
    if imported:
        importlib.import_module(_MODULES[meeting[0]])
        importlib.import_module("allsum.runtime.bootstrap.startup")
    report.send(None)
    os.read(gate, 1)
    _job = _meet(*meeting)
    report.send(time.monotonic())
    time.sleep(_DEADLINE_S)  # Leaving would take a core from the ranks that are still timed.


def _sample(way: str, imported: bool, ranks: int) -> float:
    with socket.create_server((_HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    context, children = multiprocessing.get_context("fork"), []
    (gate, opener), (reports, report) = os.pipe(), context.Pipe(duplex=False)

    def fork(function, *arguments) -> None:
        children.append(context.Process(target=function, args=(*arguments, report)))
        children[-1].start()

    def receive() -> float:
        if not reports.poll(_DEADLINE_S):
            sys.exit(f"a start-up with {way} did not end within {_DEADLINE_S} s")
        return reports.recv()

    try:
        if way != "numpy":
            fork(_serve_store, port)
            receive()
        for rank in range(ranks):
            fork(_be_rank, (way, rank, ranks, port), imported, gate)
        for _ in range(ranks):
            receive()
        start = time.monotonic()
        os.write(opener, bytes(ranks))
        return max(receive() for _ in range(ranks)) - start
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.join()
        os.close(gate)
        os.close(opener)


def main(ranks: int, rounds: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    gc.freeze()  # Or a collection in a child would copy all of torch's objects.
    samples = [[_sample(*case, ranks) for case in _CASES] for _ in range(rounds)]
    medians = map(statistics.median, zip(*samples, strict=True))
    print(json.dumps([[*case, median] for case, median in zip(_CASES, medians, strict=True)]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
