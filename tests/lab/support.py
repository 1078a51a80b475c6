"""Runs the real `allsum` command with a deadline."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

ALLSUM = [sys.executable, "-m", "allsum"]
DEADLINE_SECONDS = 120

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="no torch")
needs_mpi = pytest.mark.skipif(
    not (importlib.util.find_spec("mpi4py") and shutil.which("mpirun")),
    reason="no mpi4py or no mpirun",
)
needs_namespaces = pytest.mark.usefixtures("namespaces")


def allsum(*arguments, prefix=(), **options):
    """Run to the end. At the deadline the launcher is killed, which ends its job."""
    command = [*prefix, *ALLSUM, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, **options
    )


@contextmanager
def started(*arguments):
    command = [*ALLSUM, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def python(code):
    """Return the end of an `allsum run` command whose ranks run `code`, with `rank` defined."""
    head = "import json, os, signal, socket, sys, time\nrank = int(os.environ['RANK'])\n"
    return ["--", sys.executable, "-c", head + textwrap.dedent(code)]


def json_lines(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_all_end(processes):
    deadline = time.monotonic() + 20
    while alive := [process for process in processes if is_alive(process)]:
        if time.monotonic() > deadline:
            for process in alive:
                process.kill()
            pytest.fail(f"left behind: {alive}")
        time.sleep(0.02)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@functools.cache
def why_no_namespaces():
    """Ask only for a namespace, so that a bug in the emulator fails tests and skips none."""
    command = [sys.executable, "-c", "from allsum.lab import linux; linux.isolate()"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)
    last_line = result.stderr.strip().rpartition("\n")[2]
    return last_line if "EmulatorUnavailableError" in last_line else None


SOCKETS = """
import psutil, select

if os.environ["LOCAL_RANK"] == "0":
    server = socket.create_server(("", 5000))

def address(name):
    return psutil.net_if_addrs()[name][0].address

def sent():
    counters = psutil.net_io_counters(pernic=True)
    return {name: c.bytes_sent for name, c in counters.items() if name.startswith("link")}

def connect(host, source=""):
    while True:
        try:
            return socket.create_connection((host, 5000), 30, (source, 0))
        except ConnectionRefusedError:
            time.sleep(0.01)

def push(host, count, source=""):
    with connect(host, source) as connection:
        connection.sendall(bytes(count))
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""

def drain():
    with server.accept()[0] as connection:
        while connection.recv(1 << 20):
            pass
"""


def emulate(network, code, *options):
    return json_lines(
        allsum("run", "--emulate", network, *options, *python(SOCKETS + textwrap.dedent(code)))
    )
