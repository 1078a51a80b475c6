"""Planning that never ends by itself must not keep a rank, or its threads, alive."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from runtime.ranks import environment, free_address, run

import allsum
from allsum.cancellation import check_cancelled
from allsum.planning.selector import Selector


def plan_for_ever(once_started):
    def best(*_):
        once_started()
        while True:
            check_cancelled()
            time.sleep(0.001)

    Selector.best = best


def planner_threads():
    return [thread for thread in threading.enumerate() if thread.name == "allsum planner"]


def interrupted(comm):
    plan_for_ever(lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(allsum.PeerError if comm.rank else KeyboardInterrupt):
        comm.all_reduce(np.ones(1 << 20))
    comm.close()
    return len(planner_threads())


def test_ctrl_c_ends_planning():
    assert run(interrupted, (3, "ring:3")) == [0, 0, 0]


def mismatched(comm):
    plan_for_ever(lambda: None)
    with pytest.raises(allsum.MismatchError):
        comm.all_reduce(np.ones((1 << 20) + comm.rank))
    comm.close()
    return len(planner_threads())


def test_closing_a_failed_group_ends_its_planning():
    assert run(mismatched, (3, "ring:3")) == [0, 0, 0]


def out_of_memory(comm):
    plan_for_ever(lambda: bytearray(1 << 62))
    with pytest.raises(allsum.PeerError) as raised:
        comm.all_reduce(np.ones(1 << 20))
    return isinstance(raised.value, allsum.errors.ResourceError), raised.value.ranks


@pytest.mark.unsanitized
def test_a_planner_without_memory_is_named_as_that():
    found = run(out_of_memory, (3, "ring:3"))
    assert [(own, list(ranks)) for own, ranks in found] == [(True, [0]), (False, [0]), (False, [0])]


CRASH = """
import threading, numpy as np, allsum
from runtime.programs.test_provider import plan_for_ever

planning = threading.Event()
plan_for_ever(planning.set)
comm = allsum.init()
pending = comm.all_reduce(np.ones(1 << 20), wait=False)
if comm.rank == 0:
    planning.wait()
    raise ZeroDivisionError
pending.result()
"""


def test_a_rank_that_crashes_while_it_plans_exits():
    host, port = free_address()
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": str(port)}
    job |= {"ALLSUM_NETWORK": "line:2", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", CRASH],
            env=environment(RANK=str(rank), **job),
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=60)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert errors[0].splitlines()[-1] == "ZeroDivisionError"
    assert "PeerError" in errors[1]
