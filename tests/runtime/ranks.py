"""Runs a test's function as the ranks of a real job, with a deadline, and cleans up.

Ranks are forked from a server that has made the imports already, so a job starts in milliseconds.
A network given to local ranks makes them talk over loopback TCP, and relay, as it describes.
A rank may kill itself with SIGKILL, as `die` does. Any other death fails the test.
"""

import ctypes
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing import forkserver, popen_forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
from preloads import TORCH_MODULES, modules

import allsum

DEADLINE_S = 90
ROOT = Path(__file__).parents[2]

# Each kind of place where a group can run, as (ranks, network).
SHARED_MEMORY = (4, None)
RING = (4, "ring:4")
MACHINES = (4, "star:2")

_PRELOADED = [*modules(), "numpy.testing", "ml_dtypes", "pytest"]
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(_PRELOADED)

_poll, _polling = popen_forkserver.Popen.poll, threading.Lock()


def _poll_in_turn(self, flag=os.WNOHANG):
    """Starting a process polls all others. Of two threads that read one's status, one gets 255."""
    if flag != os.WNOHANG and self.returncode is None:
        multiprocessing.connection.wait([self.sentinel])
    with _polling:
        return _poll(self)


popen_forkserver.Popen.poll = _poll_in_turn


def torch_server(*more_modules):
    """torch has a server of its own, so that other tests neither wait for its import nor see it."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*TORCH_MODULES, *more_modules, *_PRELOADED])
    return server


_torch_server = torch_server()


@contextmanager
def forking_with_torch(server=_torch_server):
    with mock.patch.multiple(forkserver, connect_to_new_process=server.connect_to_new_process):
        yield


class Died:
    """The result of a rank that killed itself."""

    def __init__(self, status):
        self.status = status

    def __repr__(self):
        return f"Died({self.status})"


_ports_tried = itertools.count()


def free_address():
    """The kernel gives no connection a port this low, and each of pytest's workers has its own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for _ in range(500):
        port = 10_000 + 500 * (worker % 32) + (37 * os.getpid() + next(_ports_tried)) % 500
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as server:
            return server.getsockname()
    raise AssertionError("no port is free")


def environment(**variables):
    """Return this process's variables, less a launcher's, with everything held to loopback."""
    foreign = ("ALLSUM_", "RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return kept | threads | {"GLOO_SOCKET_IFNAME": "lo", "ALLSUM_INTERFACES": "lo"} | variables


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def caught(function, *arguments, **options):
    """Return the error that a call must raise, with the time that it did so as `.at`."""
    try:
        function(*arguments, **options)
    except allsum.Error as error:
        error.at = time.monotonic()
        return error
    raise AssertionError("the call did not raise")


def _main(function, arguments, variables, pipe, finalize):
    gc.freeze()  # Otherwise the collector would walk, and so copy, all that the server imported.
    for name in list(os.environ):
        if name.startswith("ALLSUM_") or name in ("RANK", "WORLD_SIZE"):
            del os.environ[name]
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pid = os.getpid()

    def announce_death(event, details):
        if event == "os.kill" and details == (pid, signal.SIGKILL):
            pipe.send((True, Died(-signal.SIGKILL)))

    sys.addaudithook(announce_death)
    status = 0
    try:
        pipe.send((True, function(*arguments)))
    except BaseException as error:
        if os.getpid() == pid:
            pipe.send((False, traceback.format_exc()))
        else:  # A child that the rank forked.
            status = int(not isinstance(error, SystemExit) or bool(error.code))
    if finalize:  # multiprocessing would skip exit handlers and the interpreter's teardown.
        ctypes.pythonapi.Py_Exit(status)
    sys.exit(status)


class Processes:
    """Processes that are killed, at the latest, when the block ends."""

    def __init__(self):
        self.processes, self._pipes = [], []

    def start(self, function, *arguments, variables=None, finalize=False):
        """Run a function in a new process, which exits as a script does if `finalize`."""
        reader, writer = context.Pipe(duplex=False)
        task = function, arguments, variables or {}, writer, finalize
        process = context.Process(target=_main, args=task)
        process.start()
        writer.close()
        self.processes.append(process)
        self._pipes.append(reader)
        return process

    def results(self, only=None, deadline_s=DEADLINE_S):
        """Return what each returned. One that raises, hangs or dies unexpectedly fails the test."""
        deadline = time.monotonic() + deadline_s
        chosen = list(range(len(self.processes)) if only is None else only)
        waiting, results = {self._pipes[i]: i for i in chosen}, {}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"processes {sorted(waiting.values())} hang"
            for pipe in ready:
                index = waiting.pop(pipe)
                try:
                    returned, results[index] = pipe.recv()
                except EOFError:
                    self.processes[index].join(10)
                    raise AssertionError(self._death(index)) from None
                assert returned, f"process {index} raised:\n{results[index]}"
        for index in chosen:
            self.processes[index].join(max(deadline - time.monotonic(), 1))
            status = self.processes[index].exitcode
            assert status is not None, f"process {index} hangs at exit"
            announced = isinstance(results[index], Died) or self._announced_death(index)
            assert status == 0 or (status == -signal.SIGKILL and announced), self._death(index)
        return [results[index] for index in chosen]

    def _announced_death(self, index):
        with suppress(EOFError):
            return self._pipes[index].poll() and isinstance(self._pipes[index].recv()[1], Died)
        return False

    def _death(self, index):
        statuses = [process.exitcode for process in self.processes]
        return f"process {index} died unexpectedly; the exit statuses are {statuses}"

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            with suppress(psutil.NoSuchProcess):
                if process.is_alive():
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
            process.kill()
            process.join()
            pipe.close()
        for index, process in enumerate(self.processes):  # Also those whose result nobody read.
            assert failure or process.exitcode in (0, -signal.SIGKILL), self._death(index)


def _joined(function, options, arguments):
    return function(allsum.init(**options), *arguments)


def start_job(processes, function, place, *arguments, timeout=60, variables=None, **options):
    size, network = place
    options |= {"network": network, "timeout": timeout, "size": size, "address": free_address()}
    for rank in range(size):
        processes.start(_joined, function, options | {"rank": rank}, arguments, variables=variables)


def run(function, place, *arguments, **options):
    """Return `function(comm, *arguments)` from each rank. None calls `close()` unless it does."""
    with Processes() as processes:
        start_job(processes, function, place, *arguments, **options)
        return processes.results()


def _joined_under_torch(function, arguments, backend, timeout_s, destroy):
    import torch.distributed as dist

    signal.alarm(DEADLINE_S + 10)  # In case pytest itself is killed.
    vars(dist).setdefault("all_gather_single", dist.all_gather_into_tensor)  # Before torch 2.13.
    vars(dist).setdefault("reduce_scatter_single", dist.reduce_scatter_tensor)
    if backend:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_s))
    result = function(*arguments)
    if destroy and dist.is_initialized():
        dist.destroy_process_group()
    return result


def start_torch_job(
    processes,
    function,
    size,
    *arguments,
    backend="allsum",
    timeout_s=60,
    network=None,
    finalize=False,
    server=_torch_server,
):
    """With `backend=None` the function makes the group. With `finalize` it is never destroyed."""
    host, port = free_address()
    job = {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
    job["ALLSUM_NETWORK"] = network or ""
    task = _joined_under_torch, function, arguments, backend, timeout_s, not finalize
    with mock.patch.dict(os.environ, environment(), clear=True), forking_with_torch(server):
        for rank in range(size):
            processes.start(*task, variables=environment(RANK=str(rank), **job), finalize=finalize)


def run_torch(function, size, *arguments, killed=(), **options):
    """Return `function(*arguments)` from each rank of a torch job, or None from those `killed`."""
    with Processes() as processes:
        start_torch_job(processes, function, size, *arguments, **options)
        results = processes.results()
    assert [rank for rank, each in enumerate(results) if isinstance(each, Died)] == list(killed)
    return [None if isinstance(each, Died) else each for each in results]


def _in_place_of(holder, streams, function, arguments, joined):
    setns = ctypes.CDLL(None, use_errno=True).setns
    for kind in ("user", "net", "uts"):
        theirs = f"/proc/{holder}/ns/{kind}"
        if not os.path.samefile(theirs, f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    for number, path in enumerate(streams, 1):
        with open(path, "a") as file:
            os.dup2(file.fileno(), number)
    function(allsum.init(timeout=60) if joined else int(os.environ["RANK"]), *arguments)


@contextmanager
def _holders(network, options):
    """Yield the process id of each rank of an emulated job in which the ranks only sleep."""
    script = f"echo $WORLD_SIZE $RANK $$; sleep {2 * DEADLINE_S}; exit"
    command = ["-m", "allsum", "run", "--emulate", str(network), *options, "--", "sh", "-c", script]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as launcher:
        try:
            holders, size = {}, 1
            while len(holders) < size:
                size, rank, holder = map(int, launcher.stdout.readline().split())
                holders[rank] = holder
            yield [holders[rank] for rank in range(size)]
        finally:
            launcher.kill()


def run_emulated(function, network, *arguments, options=(), joined=True, deadline_s=DEADLINE_S):
    """Run `function(comm, *arguments)` on emulated machines. It makes its own assertions.

    Unless `joined`, it gets its rank in place of a communicator. Each forked rank takes the
    namespaces and variables of one that `allsum run` started. The result has `stdout` and `stderr`.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        _holders(network, options) as holders,
        Processes() as processes,
    ):
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        for path in streams:
            path.touch()
        for holder in holders:
            task = holder, streams, function, arguments, joined
            processes.start(_in_place_of, *task, variables=psutil.Process(holder).environ())
        try:
            processes.results(deadline_s=deadline_s)
        finally:
            stdout, stderr = (path.read_text() for path in streams)
            sys.stderr.write(stderr)
    return SimpleNamespace(stdout=stdout, stderr=stderr)
