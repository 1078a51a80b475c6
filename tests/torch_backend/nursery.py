"""A process that imports torch once, and forks the ranks of each test's job.

It never computes, so it has no threads to lose in a fork. A network given to local ranks makes them
talk over loopback TCP, and relay, as it describes.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from preloads import modules

DEADLINE_S = 100
ROOT = Path(__file__).parents[2]
_PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "allsum.torch.backend",
    "allsum.torch.shuffle",
    "pytest",
]


def environment(**variables):
    """Return this process's variables, less a launcher's, with everything held to loopback."""
    foreign = ("ALLSUM_", "RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return kept | threads | {"GLOO_SOCKET_IFNAME": "lo", "ALLSUM_INTERFACES": "lo"} | variables


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Nursery:
    def __init__(self):
        self._channel, theirs = Pipe()
        code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as it; it.serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code], stdin=theirs.fileno(), env=environment()
            )

    def run(self, function, size, *arguments, killed=(), **options):
        """Return `function(*arguments)` from each rank, or None from those that get `killed`.

        The options are `backend` (None leaves the set-up to the function), `timeout_s`, `network`,
        and `finalize`, with which ranks end by a full exit of the interpreter.
        """
        with tempfile.TemporaryDirectory() as folder:
            self._channel.send((size, pickle.dumps((function, arguments, options)), folder))
            statuses = self._channel.recv()
            files = [Path(folder, str(rank)) for rank in range(size)]
            reports = [pickle.loads(f.read_bytes()) if f.exists() else (None, None) for f in files]
        failures = [f"rank {rank}: {text}" for rank, (_, text) in enumerate(reports) if text]
        assert not failures, "\n".join(failures)
        expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
        assert statuses == expected, statuses
        return [result for result, _ in reports]

    def close(self):
        self._channel.close()
        self._process.kill()
        self._process.wait()


def serve():
    for module in (*_PRELOADED, *modules()):
        importlib.import_module(module)
    gc.freeze()  # Or each rank's collector would walk, and so copy, all of torch.
    channel = Connection(0)
    while True:
        try:
            size, task, folder = channel.recv()
        except EOFError:
            return
        port, ranks = free_port(), []
        for rank in range(size):
            if not (pid := os.fork()):
                os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
                return _be_rank(task, Path(folder, str(rank)))
            os.setpgid(pid, pid)
            ranks.append(pid)
        channel.send(_reap(ranks))


def _reap(ranks):
    """Return each rank's exit status, or "hangs". Whatever they started ends too."""
    statuses, deadline = dict.fromkeys(ranks, "hangs"), time.monotonic() + DEADLINE_S
    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while "hangs" in statuses.values() and time.monotonic() < deadline:
        time.sleep(0.01)
        for pid in ranks:
            if end := os.waitid(os.P_PID, pid, flags):
                statuses[pid] = end.si_status * (1 if end.si_code == os.CLD_EXITED else -1)
                if statuses[pid] == 1:  # The others may be waiting for it.
                    deadline = min(deadline, time.monotonic() + 5)
    for pid in ranks:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return list(statuses.values())


def _be_rank(task, report):
    import torch.distributed as dist

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(DEADLINE_S + 10)  # In case the nursery is gone.
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    try:
        function, arguments, options = pickle.loads(task)
        os.environ["ALLSUM_NETWORK"] = options.get("network") or ""
        if backend := options.get("backend", "allsum"):
            timeout = timedelta(seconds=options.get("timeout_s", 60))
            dist.init_process_group(backend, timeout=timeout)
        report.write_bytes(pickle.dumps((function(*arguments), None)))
        if options.get("finalize"):
            return
        if dist.is_initialized():
            dist.destroy_process_group()
    except SystemExit:
        raise
    except BaseException:
        report.write_bytes(pickle.dumps((None, traceback.format_exc())))
        os._exit(1)
    os._exit(0)
