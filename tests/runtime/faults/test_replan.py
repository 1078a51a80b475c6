"""A replan frees what it replaces. One that cannot finish names the rank that held it up."""

import asyncio
import gc
import threading

import psutil
import pytest
from lab.support import why_no_namespaces
from runtime.ranks import caught, run, run_emulated

import allsum
from allsum.runtime.bootstrap import startup


def gets_stuck(comm, late):
    if comm.rank == late:
        startup.connect_ranks = lambda *_: asyncio.sleep(60)
    comm.barrier()
    comm.timeout = 1
    return caught(comm.replan)


@pytest.mark.parametrize("late", [0, 2])
def test_a_time_out_names_the_late_rank(late):
    for error in run(gets_stuck, (3, "star:3"), late):
        assert isinstance(error, allsum.TimeoutError), error
        assert error.ranks == [late]


def replans(comm):
    gc.disable()
    held = []
    for _ in range(3):
        comm.barrier()
        held.append((psutil.Process().num_fds(), threading.active_count()))
        comm.replan()
    assert all(now <= first for each in held for now, first in zip(each, held[0], strict=True)), (
        held
    )


def test_replanning_keeps_no_descriptor_or_thread(monkeypatch):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    monkeypatch.setenv("ALLSUM_CACHE", "off")
    run_emulated(replans, "line:2@20Mbit/s")
