"""The process between a launcher and its job. It builds the network and outlives the launcher.

It reads a `Job`, then signal numbers to forward, and answers once: with the failures in the order
in which they happened, or with an `Error`. When the launcher's end of the channel closes, for
whatever reason, it kills every descendant at once.
"""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING

import psutil

from allsum.errors import Error, InputError
from allsum.lab import linux
from allsum.lab.job import HOSTS_VARIABLE, SWITCHES_VARIABLE, Job, Process
from allsum.lab.launcher import STOP_SIGNALS, ProcessFailure, output

if TYPE_CHECKING:
    from allsum.lab.emulator.impairments import ImpairedLinks

# How long processes get to report an error or finish after a signal, and then to obey SIGTERM.
_GRACE_SECONDS = 3.0
_TERMINATE_SECONDS = 1.0


class _Supervisor:
    def __init__(self, job: Job, launcher: Connection) -> None:
        self._job = job
        self._launcher = launcher
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self._failures: list[ProcessFailure] = []
        self._pipes: dict[int, int] = {}
        self._relay = threading.Thread(target=output.relay, args=[self._pipes], daemon=True)
        self._signals = _signal_pipe()
        self._stopping = False
        self._impaired: ImpairedLinks | None = None

    def run(self) -> list[ProcessFailure]:
        """Run the job to its end. Raises `EOFError` if the launcher goes first."""
        try:
            self._start_all()
            self._watch(None)
            if self._running:
                self._watch(_GRACE_SECONDS)
            overflowed = self._impaired.overflowed() if self._impaired else 0
            failures = list(self._failures)  # What dies from here on was ended by us.
            self._signal_all(signal.SIGTERM)
            self._signal_all(signal.SIGCONT)
            self._watch(_TERMINATE_SECONDS)
        finally:
            _kill_descendants()
        while self._relay.is_alive() and not self._launcher.poll():
            self._relay.join(0.1)
        if overflowed:
            print(
                f"allsum: the emulator fell behind and lost {overflowed} frames; "
                "use slower links, or raise the sysctl net.core.rmem_max",
                file=sys.stderr,
            )
        return failures

    def _start_all(self) -> None:
        namespaces: dict[str, int] = {}
        environment = self._job.environment
        if self._job.emulation:
            if sys.platform != "linux":  # There the builder cannot even be imported.
                raise linux.EmulatorUnavailableError(
                    "the emulator needs Linux's network namespaces"
                )
            from allsum.lab.emulator import builder

            namespaces, self._impaired = builder.build(self._job.emulation, self._check_cancelled)
            paths = (f"{host}=/proc/{os.getpid()}/fd/{fd}" for host, fd in namespaces.items())
            environment = environment | {
                HOSTS_VARIABLE: ",".join(paths),
                SWITCHES_VARIABLE: f"/proc/{os.getpid()}/ns/net",
            }
        for process in self._job.processes:
            self._check_cancelled()
            self._start(process, environment, namespaces.get(process.host))
        self._relay.start()
        if self._impaired:
            self._impaired.propagate_carriers()

    def _check_cancelled(self) -> None:
        if self._launcher.poll():
            raise Error(f"the job was stopped by signal {self._launcher.recv()} as it started")

    def _start(self, process: Process, environment: dict[str, str], namespace: int | None) -> None:
        def prepare() -> None:
            linux.die_with_parent()
            if namespace is not None:
                linux.enter_host(namespace, process.host)

        try:
            (out, child_out), (err, child_err) = os.pipe(), os.pipe()
            child = subprocess.Popen(
                process.command,
                env=environment | process.variables,
                stdin=None if process.reads_stdin else subprocess.DEVNULL,
                stdout=child_out,
                stderr=child_err,
                process_group=0,
                preexec_fn=prepare,
            )
        except OSError as error:
            kind = InputError if error.filename else Error
            raise kind(f"cannot run {process.command[0]!r}: {error.strerror}") from error
        os.close(child_out)
        os.close(child_err)
        self._pipes.update({out: 1, err: 2})
        self._running[child.pid] = process.name, child

    def _watch(self, seconds: float | None) -> None:
        """Wait for every process to end, for at most `seconds`, or if None until the job fails."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while self._running:
            left = None if deadline is None else deadline - time.monotonic()
            if self._stopping if left is None else left <= 0:
                return
            ready = wait([self._launcher, self._signals], left)
            if self._launcher in ready:
                self._forward([self._launcher.recv()])
            if self._signals in ready:
                self._forward(set(os.read(self._signals, 4096)) - {signal.SIGCHLD})
                self._reap()

    def _forward(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._signal_all(number)
            self._stopping = True

    def _signal_all(self, number: int) -> None:
        for pid in self._running:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)

    def _reap(self) -> None:
        failures = []
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._running:
                    name, child = self._running.pop(ended[0])
                    child.returncode = os.waitstatus_to_exitcode(ended[1])
                    if child.returncode:
                        failures.append(ProcessFailure(name, child.returncode))
        # Of those found dead together, one that was killed is likelier to be the cause.
        self._failures += sorted(failures, key=lambda failure: failure.status > 0)
        if failures and not self._job.keep_going:
            self._stopping = True


def _signal_pipe() -> int:
    """Return a pipe that receives the number of each signal."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    return reader


def _kill_descendants() -> None:
    """Orphans become our children, so this finds even those that left their session."""
    deadline = time.monotonic() + 10
    while (descendants := psutil.Process().children(recursive=True)) and (
        time.monotonic() < deadline
    ):
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        time.sleep(0.005)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def _serve(launcher: Connection) -> None:
    job: Job = launcher.recv()
    linux.adopt_orphans()
    links = len(job.emulation.network.links) if job.emulation else 0
    _allow_descriptors(3 * len(job.processes) + 2 * links + 512)
    answer: list[ProcessFailure] | Error
    try:
        answer = _Supervisor(job, launcher).run()
    except Error as error:
        answer = error
    finally:
        if job.scratch:
            shutil.rmtree(job.scratch, ignore_errors=True)
    launcher.send(answer)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
