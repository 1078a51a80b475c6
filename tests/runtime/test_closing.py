"""Closing delivers what was sent, or raises, and frees what the job held."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from lab.support import needs_namespaces
from runtime.ranks import DEADLINE_S, Processes, caught, context, die, run, run_emulated, start_job

import allsum
from allsum.runtime.communicator import group_of

MESSAGES = 12


def sends_into_a_blink(comm, closes_subgroup):
    from allsum.lab import faults

    group = comm.split(0) if closes_subgroup else comm
    group.barrier()
    if comm.rank == 1:
        assert [group.recv(np.empty(512), 0)[0] for _ in range(MESSAGES)] == list(range(MESSAGES))
        return
    time.sleep(0.2)
    faults.drop_everything(0)
    mended = threading.Event()
    threading.Timer(3, lambda: (mended.set(), faults.drop_everything(0, dropping=False))).start()
    for index in range(MESSAGES):
        group.send(np.full(512, float(index)), 1)
    group.close()
    assert mended.is_set()


@needs_namespaces
@pytest.mark.parametrize("closes_subgroup", [False, True])
def test_close_waits_out_a_link_that_blinks(closes_subgroup):
    run_emulated(sends_into_a_blink, "line:2@100Mbit/s", closes_subgroup)


def relays_into_a_blink(comm, mends):
    from allsum.lab import faults

    comm.barrier()
    if comm.rank == 2:
        comm.timeout = 60 if mends else 6
        if mends:
            assert comm.recv(np.empty(512), 0)[0] == 7
        else:
            caught(comm.recv, np.empty(512), 0)
    elif comm.rank == 0:
        time.sleep(1)
        comm.send(np.full(512, 7.0), 2)
        assert mends or caught(comm.close).ranks == [1]
    else:
        time.sleep(0.2)
        faults.drop_everything(1)
        if mends:
            threading.Timer(3, faults.drop_everything, [1], {"dropping": False}).start()
        else:
            comm.timeout = 3  # It ends before the link counts as lost.
            error = caught(comm.close)
            assert (type(error), error.ranks) == (allsum.TimeoutError, [2])
    comm.close()


@needs_namespaces
@pytest.mark.parametrize("mends", [True, False])
def test_a_closing_relay_delivers_what_it_holds_or_raises(mends):
    run_emulated(relays_into_a_blink, "line:3@100Mbit/s", mends)


def reads_an_old_error_after_a_new_loss(comm):
    from allsum.lab import faults

    comm.barrier()
    if comm.rank == 2:
        time.sleep(0.3)
        die()
    old = comm.barrier(wait=False)
    while not old.done():
        time.sleep(0.01)
    comm = comm.recover()
    if comm.rank == 0:
        time.sleep(0.3)
        faults.drop_everything(0)
        comm.send(np.ones(1), 1)
    while not group_of(comm).native.fault():
        time.sleep(0.01)
    assert caught(old.result).ranks == [2]
    assert "may not have arrived" in str(caught(comm.close))


@needs_namespaces
def test_an_error_from_before_a_recovery_does_not_hide_a_later_loss(monkeypatch):
    monkeypatch.setenv("ALLSUM_LINK_TIMEOUT", "2")
    run_emulated(reads_an_old_error_after_a_new_loss, "line:3@100Mbit/s")


def closes_with_a_send_pending(comm):
    comm.barrier()
    if comm.rank == 1:
        return caught(comm.recv, np.zeros(1), 0, tag=1)
    comm.send(np.zeros(100_000), 1, wait=False)
    comm.timeout = 0.5
    return caught(comm.close)


def test_close_raises_if_a_send_cannot_finish():
    closer, peer = run(closes_with_a_send_pending, (2, None))
    assert isinstance(closer, allsum.TimeoutError)
    assert peer.ranks == [0]


def ignores_a_send(comm, ending, sent):
    unused = comm.split(0)
    if comm.rank == 0:
        pending = comm.send(np.zeros(100_000), 1, wait=False)
        sent.set()
    assert sent.wait(60)
    if (comm.rank, ending) in [(2, "a bystander aborts"), (0, "the sender aborts")]:
        comm.abort()
    if (comm.rank, ending) == (1, "the receiver leaves"):
        comm.close()
    if comm.rank:
        time.sleep(DEADLINE_S)
    while not pending.done():
        time.sleep(0.01)
    unused.close()
    return comm.close() if ending == "the sender aborts" else caught(comm.close).ranks


@pytest.mark.parametrize(
    ("ending", "blamed"),
    [("a bystander aborts", [2]), ("the receiver leaves", [1]), ("the sender aborts", None)],
)
def test_close_raises_for_a_failed_send_that_nobody_waited_for(ending, blamed):
    sent = context.Event()
    with Processes() as job:
        start_job(job, ignores_a_send, (3, None), ending, sent)
        assert job.results(only=[0]) == [blamed]


def drops_a_group_with_a_send_pending(comm):
    pair = comm.split(0)
    if comm.rank == 0:
        pair.send(np.zeros(100_000), 1, wait=False)
        del pair
        gc.collect()
    comm.barrier()
    return caught(comm.close) if comm.rank == 0 else None


def test_close_raises_for_a_send_whose_communicator_was_dropped():
    error, _ = run(drops_a_group_with_a_send_pending, (2, None))
    assert "dropped a communicator" in str(error)


def drops_a_group_whose_receiver_died(comm):
    group = comm.split(0)
    if comm.rank == 0:
        group.send(np.zeros(100_000), 1, wait=False)
    pids = comm.all_gather(np.array([os.getpid()])).ravel()
    if comm.rank == 1:
        time.sleep(60)
    os.kill(pids[1], signal.SIGKILL)
    while not group_of(group).native.fault():
        time.sleep(0.01)
    del group
    gc.collect()
    return caught(comm.close).ranks


def test_dropping_a_failed_communicator_leaves_the_blame_with_the_dead_rank():
    with Processes() as job:
        start_job(job, drops_a_group_whose_receiver_died, (2, None))
        assert job.results(only=[0]) == [[1]]


def drops_a_group_after_a_wait_timed_out(comm):
    pair = comm.split(0)
    if comm.rank == 0:
        assert isinstance(caught(pair.barrier(wait=False).result, 0.05), TimeoutError)
        del pair
        gc.collect()
    comm.barrier()
    return comm.close()


def test_close_does_not_raise_for_a_collective_whose_communicator_was_dropped():
    assert run(drops_a_group_after_a_wait_timed_out, (2, None)) == [None, None]


def send_from_1_to_a_rank_that_leaves(comm):
    """Return, on rank 1, the group of a failed send that nobody has waited for."""
    pair = comm.split(comm.rank // 2)
    if comm.rank == 1:
        pending = pair.send(np.zeros(100_000), 0, wait=False)
    comm.barrier()
    if comm.rank != 1:
        return pair.close()
    while not pending.done():
        time.sleep(0.01)
    return pair


def relays_with_a_failed_send(comm):
    ends = comm.split(comm.rank % 2)
    _kept = send_from_1_to_a_rank_that_leaves(comm)
    if comm.rank == 1:
        return caught(comm.close).ranks
    time.sleep(0.5)
    return ends.all_reduce(np.ones(1))[0]


def test_a_relay_with_a_failed_send_serves_the_others_before_it_raises():
    assert run(relays_with_a_failed_send, (3, "line:3")) == [2, [0], 2]


def replans_with_a_failed_send(comm, keeps_group):
    pair = send_from_1_to_a_rank_that_leaves(comm)
    if not keeps_group:
        del pair
        gc.collect()
    comm.replan()
    assert comm.all_reduce(np.ones(1))[0] == 3
    return caught(comm.close).ranks if comm.rank == 1 else None


@pytest.mark.parametrize("keeps_group", [False, True])
def test_a_send_that_failed_before_a_replan_is_raised_by_close(keeps_group):
    assert run(replans_with_a_failed_send, (3, "line:3"), keeps_group) == [None, [0], None]


def replans_and_recovers_with_a_failed_send(comm):
    send_from_1_to_a_rank_that_leaves(comm)
    gc.collect()
    comm.replan()
    comm.abort()
    with comm.recover() as recovered:
        return recovered.all_reduce(np.ones(1))[0]


def test_a_recovery_allows_for_a_send_that_failed_before_a_replan():
    assert run(replans_and_recovers_with_a_failed_send, (3, "line:3")) == [3, 3, 3]


def crashes_through_finally(comm, closes_subgroup):
    group = comm.split(0) if closes_subgroup else comm
    if comm.rank == 1:
        return caught(group.recv, np.zeros(1), 0, tag=1)
    comm.timeout = group.timeout = 3600
    group.send(np.zeros(100_000), 1, wait=False)
    try:
        raise KeyError
    except KeyError:
        return caught(group.close)


@pytest.mark.parametrize("closes_subgroup", [False, True])
def test_close_soon_gives_up_a_pending_send_during_an_exception(closes_subgroup):
    closer, peer = run(crashes_through_finally, (2, "line:2"), closes_subgroup)
    assert isinstance(closer, allsum.TimeoutError)
    assert "KeyError is being handled" in str(closer)
    assert (type(peer), peer.ranks) == (allsum.PeerError, [0])


def closes_beside_a_stopped_rank(comm):
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        return comm.recv(np.zeros(1), 0)[0]
    comm.send(np.ones(1), 1)
    comm.close()


@pytest.mark.parametrize("network", [None, "line:2"])
def test_close_does_not_wait_for_a_stopped_rank_whose_machine_has_the_data(network):
    with Processes() as job:
        start_job(job, closes_beside_a_stopped_rank, (2, network))
        job.results(only=[0], deadline_s=30)
        while psutil.Process(job.processes[1].pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        os.kill(job.processes[1].pid, signal.SIGCONT)
        assert job.results(only=[1]) == [1]


# What gVisor does: TCP_INFO succeeds, and is all zeros.
ZERO_COUNTERS = """
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int getsockopt(int fd, int level, int name, void* value, socklen_t* size) {
  int result = syscall(SYS_getsockopt, fd, level, name, value, size);
  if (result == 0 && level == IPPROTO_TCP && name == TCP_INFO) memset(value, 0, *size);
  return result;
}
"""
EXITS_BEHIND_A_DEAD_LINK = """
import os, time, allsum, numpy as np
from allsum.lab import faults
comm = allsum.init(timeout=60)
group = comm.split(0)
if comm.rank == 0:
    group.send(np.ones(1000), 1)
else:
    group.recv(np.ones(1000), 0)
group.close()
comm.barrier()
assert all(link.sent and link.received for link in comm.stats())
if comm.rank == 0:
    time.sleep(0.5)
    faults.drop_everything(0)
    comm.send(np.ones(10), 1)
else:
    try:
        comm.recv(np.ones(10), 0)
    except allsum.PeerError as error:
        print("lost", *error.ranks)
"""


@needs_namespaces
@pytest.mark.parametrize("counters", [True, pytest.param(False, marks=pytest.mark.unsanitized)])
def test_an_exit_that_cannot_deliver_fails(counters, tmp_path, monkeypatch):
    monkeypatch.setenv("ALLSUM_LINK_TIMEOUT", "2")
    program = [sys.executable, "-c", EXITS_BEHIND_A_DEAD_LINK]
    if not counters:
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        compile_ = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "zero.so"]
        subprocess.run(compile_, input=ZERO_COUNTERS, text=True, check=True, timeout=DEADLINE_S)
        program = ["env", f"LD_PRELOAD={tmp_path / 'zero.so'}", *program]
    launcher = [sys.executable, "-m", "allsum", "run", "--emulate", "line:2@100Mbit/s"]
    result = subprocess.run(
        [*launcher, "--keep-going", "--", *program],
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    assert (result.returncode, result.stdout) == (1, "lost 0 1\n"), result.stderr
    assert "the last data sent may not have arrived" in result.stderr


def closes_in_a_handler_during_stats(comm):
    from allsum.runtime.transport import link_monitor

    signal.signal(signal.SIGTERM, lambda *_: comm.close())
    link_monitor.is_processor_limited = lambda *_: signal.raise_signal(signal.SIGTERM)
    comm.barrier()
    comm.barrier()  # Bytes count once they are acknowledged, as the first one's now are.
    assert comm.stats()[0].sent
    assert "closed" in str(caught(comm.barrier))


def test_a_signal_handler_can_close_in_the_middle_of_stats():
    run(closes_in_a_handler_during_stats, (2, "line:2"))


def holdings():
    me = psutil.Process()
    shared = sum("memfd:allsum" in each.path for each in me.memory_maps(grouped=False))
    return me.num_fds(), shared, sorted(each.name for each in threading.enumerate())


def await_holdings(expected, threads):
    """A thread that has been joined is listed by the kernel for a moment longer."""
    deadline = time.monotonic() + 20
    while (now := (holdings(), psutil.Process().num_threads())) != (expected, threads):
        assert time.monotonic() < deadline, (now, expected, threads)
        time.sleep(0.01)


def replans_with_subgroups(comm, relays):
    gc.disable()
    comm.replan().barrier()
    time.sleep(0.1)
    before, threads, kept = holdings(), psutil.Process().num_threads(), []
    for _ in range(2):
        pair = comm.split(0 if comm.rank % 2 == 0 else None)
        kept.append(pair)
        comm.replan()
        if pair:
            time.sleep(0.2)
            assert (pair.all_reduce(np.ones(100_000)) == 2).all()
            pair.close()
        assert relays or holdings() == before
        await_holdings(before, threads)
        comm.barrier()


def test_a_replaced_job_is_freed_when_its_last_subgroup_closes():
    run(replans_with_subgroups, (4, "line:2"), False)


@needs_namespaces
def test_a_replaced_job_relays_until_the_last_subgroup_of_any_rank_closes():
    run_emulated(replans_with_subgroups, "line:3@50Mbit/s", True)


def opens_and_closes():
    gc.disable()
    before = holdings()
    comm = allsum.init()
    comm.split(0).barrier()
    comm.close()
    return holdings() == before


def test_a_closed_communicator_holds_nothing():
    with Processes() as job:
        job.start(opens_and_closes)
        assert job.results() == [True]
