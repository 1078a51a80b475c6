"""Runs a test's function as the ranks of a real job, with a deadline, and cleans up.

Ranks are forked from a server that has imported allsum already, so a job starts in milliseconds.
A network given to local ranks makes them talk over loopback TCP, and relay, as it describes.
"""

import ctypes
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
from preloads import modules

import allsum

DEADLINE_S = 90

# Each kind of place where a group can run, as (ranks, network).
SHARED_MEMORY = (4, None)
RING = (4, "ring:4")
MACHINES = (4, "star:2")

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([*modules(), "numpy.testing", "ml_dtypes", "pytest"])


class Died:
    """The result of a rank that ended without one."""

    def __init__(self, status):
        self.status = status

    def __repr__(self):
        return f"Died({self.status})"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()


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


def _main(function, arguments, variables, pipe):
    for name in list(os.environ):
        if name.startswith("ALLSUM_") or name in ("RANK", "WORLD_SIZE"):
            del os.environ[name]
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        pipe.send((True, function(*arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


class Processes:
    """Processes that are killed, at the latest, when the block ends."""

    def __init__(self):
        self.processes, self._pipes = [], []

    def start(self, function, *arguments, variables=None):
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_main, args=(function, arguments, variables or {}, writer))
        process.start()
        writer.close()
        self.processes.append(process)
        self._pipes.append(reader)
        return process

    def results(self, only=None, deadline_s=DEADLINE_S):
        """Return what each returned. One that raised, or does not end, fails the test."""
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
                    assert returned, f"process {index} raised:\n{results[index]}"
                except EOFError:
                    self.processes[index].join(10)
                    results[index] = Died(self.processes[index].exitcode)
        for index in chosen:
            self.processes[index].join(max(deadline - time.monotonic(), 1))
            status = self.processes[index].exitcode
            assert status in (0, -signal.SIGKILL), f"process {index} ended with {status}"
        return [results[index] for index in chosen]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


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


def run_emulated(function, network, *arguments, options=(), joined=True):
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
            deaths = [each for each in processes.results() if each and each.status]
            assert not deaths, deaths
        finally:
            stdout, stderr = (path.read_text() for path in streams)
            sys.stderr.write(stderr)
    return SimpleNamespace(stdout=stdout, stderr=stderr)
