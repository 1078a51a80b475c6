import itertools
import os
import resource
import signal
import threading
import time

import numpy as np
import pytest
from runtime.checks import EVERY, check
from runtime.ranks import Died, Processes, caught, die, run, start_job

import allsum
from allsum.runtime.faults.recovery import View


def survives(comm, fates, steps=30):
    """`fates` maps a rank to when it dies: at a step, or "in recovery". Returns what was done."""
    fate, history = fates.get(comm.rank), []
    with comm:
        while (step := comm.completed_calls) < steps:
            if step == fate:
                threading.Timer(0.001, die).start()
                time.sleep(0.1 * (step % 2))
            try:
                x = comm.all_reduce(np.full(100_000, 1 << comm.job_ranks[comm.rank]))
                assert (x == sum(1 << rank for rank in comm.job_ranks)).all()
                history[step:] = [int(x[0])]
                time.sleep(0.005)
            except allsum.PeerError:
                if fate == "in recovery":
                    threading.Timer(0.002, die).start()
                    time.sleep(0.01 * (comm.rank % 2))
                comm = comm.recover()
                time.sleep(5 if fate == "in recovery" else 0)
        check(comm, EVERY, (30_000,), root=comm.size - 1)
        check(comm.split(comm.rank % 2), EVERY, (30_000,))
        return comm.job_ranks, tuple(history)


@pytest.mark.parametrize(
    ("place", "fates"),
    [
        ((4, None), {0: 5}),
        ((4, None), {3: 4, 0: 11, 1: 20}),
        ((4, "ring:4"), {0: 6}),
        ((4, "cycle:4"), {2: 7}),
        ((6, "star:3"), {0: 4, 1: 4}),
        ((6, "ring:3"), {2: 5, 5: "in recovery"}),
        ((5, "complete:5"), {1: 4, 0: "in recovery"}),
    ],
)
def test_the_survivors_go_on_from_the_same_step(place, fates):
    results = {each for each in run(survives, place, fates) if not isinstance(each, Died)}
    ((survivors, history),) = results
    assert survivors == tuple(rank for rank in range(place[0]) if rank not in fates)
    assert len(history) == 30


def cut_in_two(comm, victim):
    comm.barrier()
    if comm.rank == victim:
        time.sleep(0.3)
        die()
    caught(comm.barrier)
    try:
        comm = comm.recover()
    except allsum.PeerError as error:
        return error.ranks
    check(comm, EVERY, (1000,))
    return comm.job_ranks


def test_only_a_majority_goes_on():
    results = run(cut_in_two, (5, "line:5"), 1)
    assert [results[0], *results[2:]] == [[1, 2, 3, 4], *[(2, 3, 4)] * 3]


def test_a_death_that_nobody_can_prove_counts_against_both_sides():
    results = run(cut_in_two, (5, "line:5"), 2)
    assert results[:2] + results[3:] == [[2, 3, 4]] * 2 + [[0, 1, 2]] * 2


def test_no_two_sides_have_a_quorum():
    everyone = frozenset(range(5))
    for fates in itertools.product(["left", "right", "dead", "both know"], repeat=5):

        def having(*names, fates=fates):
            return frozenset(rank for rank in everyone if fates[rank] in names)

        for proved in (having("both know"), having("dead", "both know")):
            sides = [("left", having("dead", "both know")), ("right", proved)]
            views = [
                View(1, everyone, everyone - having(s), dead, frozenset()) for s, dead in sides
            ]
            assert not all(view.survivors and view.has_quorum for view in views)


def after_a_mismatch(comm):
    comm.barrier()
    assert isinstance(caught(comm.all_reduce, np.zeros(comm.rank)), allsum.MismatchError)
    old, comm = comm, comm.recover()
    old.close()
    assert comm.completed_calls == 1
    check(comm, EVERY, (30_000,))
    return comm.size


def test_everyone_goes_on_after_a_mismatch(place):
    assert run(after_a_mismatch, place) == [4] * 4


def drops_the_stopped(comm):
    comm.barrier()
    comm.timeout = 1
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    assert caught(comm.barrier).ranks == [0]
    comm.timeout = 30
    if comm.rank == 0:
        return caught(comm.recover)
    comm = comm.recover()
    check(comm, EVERY, (30_000,))
    return comm.job_ranks


def test_a_stopped_rank_is_left_behind_and_cannot_go_on_alone(place):
    with Processes() as job:
        start_job(job, drops_the_stopped, place)
        assert job.results(only=[1, 2, 3]) == [(1, 2, 3)] * 3
        os.kill(job.processes[0].pid, signal.SIGCONT)
        assert isinstance(job.results(only=[0])[0], allsum.PeerError)


def rows_and_columns(comm):
    row, column = comm.split(comm.rank // 2), comm.split(comm.rank % 2)
    if comm.rank == 2:
        time.sleep(0.3)
        die()
    # Rank 0 fails in its column, while rank 1 waits for it in their row, which is healthy.
    caught((column if comm.rank == 0 else row).barrier)
    return comm.recover().job_ranks


def test_recovery_frees_survivors_that_wait_in_a_subgroup():
    with Processes() as job:
        start_job(job, rows_and_columns, (4, None))
        assert job.results(only=[0, 1, 3], deadline_s=30) == [(0, 1, 3)] * 3


def stops_behind_a_relay(comm):
    x = np.ones(8_000_000)
    comm.barrier()
    comm.timeout = 1
    if comm.rank == 3:
        comm.recv(x, 1, wait=False)
        while x[0]:
            time.sleep(0.0001)
        os.kill(os.getpid(), signal.SIGSTOP)
    if comm.rank == 1:
        comm.send(x * 0, 3, wait=False)
    caught(comm.barrier)
    comm.timeout = 30
    comm = comm.recover()
    check(comm, EVERY, (300_000,))
    return comm.job_ranks


def test_data_for_a_stopped_rank_does_not_clog_a_relay():
    links = [{"between": ["hub", leaf], "bandwidth": "1 Gbit/s"} for leaf in "abc"]
    with Processes() as job:
        start_job(job, stops_behind_a_relay, (4, {"ranks": ["hub", *"abc"], "links": links}))
        assert job.results(only=[0, 1, 2]) == [(0, 1, 2)] * 3


def out_of_files(comm):
    comm.barrier()
    comm.barrier()
    if comm.rank == 1:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )
    return str(caught(comm.recover))


@pytest.mark.unsanitized
def test_recovery_gives_up_when_its_group_cannot_form():
    assert "too many open files" in run(out_of_files, (2, None))[1]


def wakes_after_the_end(comm):
    x = np.ones(4_000_000)
    comm.all_reduce(x)
    comm.timeout = 1
    if comm.rank == 2:
        comm.all_reduce(x, wait=False)
        os.kill(os.getpid(), signal.SIGSTOP)
        caught(comm.barrier)
        return caught(comm.recover)
    caught(comm.all_reduce, x)
    comm.timeout = 30
    comm.recover().barrier()
    die()


@pytest.mark.parametrize("network", [None, "complete:3"])
def test_a_rank_that_wakes_to_find_all_dead_does_not_redo_the_job(network):
    with Processes() as job:
        start_job(job, wakes_after_the_end, (3, network))
        job.results(only=[0, 1])
        os.kill(job.processes[2].pid, signal.SIGCONT)
        assert isinstance(job.results(only=[2])[0], allsum.PeerError)
