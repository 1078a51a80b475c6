"""allsum shares its process with signals, forks and threads, and leaves nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from runtime.checks import EVERY, check
from runtime.ranks import DEADLINE_S, Processes, caught, context, die, free_address, run, start_job

import allsum


def ticking(comm):
    ticks = []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(0))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    time.sleep(0.2 * (comm.rank == 0))
    check(comm, EVERY, (200_000,))
    signal.setitimer(signal.ITIMER_REAL, 0)
    return len(ticks)


def test_signals_are_harmless(place):
    assert min(run(ticking, place)) > 0


def forks(comm):
    future = comm.all_reduce(np.ones(1_000_000), wait=False)
    if (child := os.fork()) == 0:
        refused = isinstance(caught(comm.barrier), allsum.InputError)
        comm.close()
        with allsum.init() as own:
            own.barrier()
        os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (future.result() == 4).all()
    comm.barrier()
    if comm.rank != 2:
        start = time.monotonic()
        error = caught(comm.barrier)
        return error.ranks, error.at - start < 4
    if os.fork() == 0:
        time.sleep(5)  # A worker that outlives its parent must not hide the death.
        os._exit(0)
    die()


@pytest.mark.unsanitized
def test_a_forked_child_does_no_harm(place):
    with Processes() as job:
        start_job(job, forks, place)
        assert job.results(only=[0, 1, 3]) == [([2], True)] * 3


def holdings():
    gc.collect()
    me = psutil.Process()
    maps = Path("/proc/self/maps").read_text().count("memfd:allsum")
    return me.num_fds(), me.num_threads(), maps


def many_groups(rank, address, network):
    def one_job(groups):
        with allsum.init(network, rank=rank, size=2, address=address) as comm:
            before = holdings()
            for index in range(groups):
                group = comm.split(0)
                assert (group.all_reduce(np.ones(2000)) == 2).all()
                if index % 2:
                    group.close()
                del group
                comm.subgroup([0, 1]).close()  # Before its memory has arrived.
            comm.barrier()
            deadline = time.monotonic() + 20
            while any(now > then + 1 for now, then in zip(holdings(), before, strict=True)):
                assert time.monotonic() < deadline, (holdings(), before)
                time.sleep(0.01)
            comm.barrier()  # A peer that closed would free what had leaked.

    def settled_holdings():
        """A thread that has been joined is listed by the kernel for a moment longer."""
        deadline = time.monotonic() + 20
        while psutil.Process().num_threads() != threads:
            assert time.monotonic() < deadline, "a thread is left"
            time.sleep(0.01)
        return holdings()

    with ThreadPoolExecutor(1) as pool:  # ThreadSanitizer starts its own thread with our first.
        threads = pool.submit(psutil.Process().num_threads).result() - 1
    one_job(1)
    before = settled_holdings()
    for groups in (300, 2, 2):
        one_job(groups)
    assert settled_holdings() == before


@pytest.mark.parametrize("network", [None, "line:2"])
def test_groups_and_jobs_leak_nothing(network):
    address = free_address()
    with Processes() as job:
        for rank in range(2):
            job.start(many_groups, rank, address, network)
        job.results()


def named_things(comm):
    check(comm, EVERY, (100_000,))
    me = psutil.Process()
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if " rw-s " in line]
    assert shared
    assert all("memfd:" in line for line in shared)
    return [each.laddr for each in me.net_connections("unix") if each.laddr.startswith("/")]


def test_nothing_has_a_name_that_could_outlive_a_kill():
    assert run(named_things, (4, "star:2")) == [[]] * 4


def small_calls(comm):
    x = np.zeros(1, int)
    return sum(int(comm.all_reduce(x + i)[0]) for i in range(1000))


def test_many_more_ranks_than_cores():
    assert run(small_calls, (16, None)) == [16 * sum(range(1000))] * 16


def test_python_exits_cleanly_with_calls_pending_in_daemon_threads():
    code = """
import threading, time, allsum, numpy as np
comm = allsum.init()
def wait():
    try:
        comm.recv(np.zeros(1), 0)
    except allsum.InputError:
        pass
for _ in range(4):
    threading.Thread(target=wait, daemon=True).start()
pending = comm.recv(np.zeros(1), 0, wait=False)
time.sleep(0.1)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=DEADLINE_S)
    assert (result.returncode, result.stderr) == (0, b"")


def test_running_collectives_needs_numpy_alone():
    code = """
import sys, allsum, numpy as np
allsum.init().all_reduce(np.ones(100_000))
assert not {"scipy", "highspy", "rich", "psutil", "pyroute2", "torch"} & sys.modules.keys()
"""
    command = ["-m", "allsum", "run", "-n", "2", "--", sys.executable, "-c", code]
    subprocess.run([sys.executable, *command], check=True, timeout=DEADLINE_S)


EXIT_HANDLER = """
import atexit
atexit.register(lambda: print(comm.all_reduce(np.ones(100_000))[0]))
import allsum, numpy as np
comm = allsum.init("line:2", timeout=60)
"""


def test_an_exit_handler_registered_before_the_import_can_make_calls():
    command = ["-m", "allsum", "run", "-n", "2", "--", sys.executable, "-c", EXIT_HANDLER]
    result = subprocess.run([sys.executable, *command], capture_output=True, timeout=DEADLINE_S)
    assert (result.stdout.split(), result.stderr) == ([b"2.0"] * 2, b"")


def raises_with_a_call_pending(rank, address):
    comm = allsum.init(rank=rank, size=2, address=address, timeout=600)
    if rank == 1:
        return caught(comm.recv, np.zeros(1), 0).ranks
    comm.barrier(wait=False)
    raise ZeroDivisionError


def test_a_child_of_multiprocessing_that_crashes_leaves_at_once():
    address = free_address()
    crashing = context.Process(target=raises_with_a_call_pending, args=(0, address))
    with Processes() as job:
        crashing.start()
        try:
            job.start(raises_with_a_call_pending, 1, address)
            assert job.results() == [[0]]
        finally:
            crashing.kill()
            crashing.join()
