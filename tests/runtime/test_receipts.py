"""Closing raises if a relay may have kept a message, and not otherwise."""

import contextlib
import json
import os
import threading
import time

import numpy as np
import psutil
import pytest
from lab.support import needs_namespaces
from runtime.ranks import DEADLINE_S, Processes, caught, die, run, run_emulated, start_job

import allsum
from allsum.runtime.communicator import group_of


def processes_of(comm):
    return [psutil.Process(int(pid)) for pid in comm.all_gather([os.getpid()])[:, 0]]


def noise(size):
    return np.random.default_rng(0).integers(0, 256, size, np.uint8)


def await_gone(comm, rank):
    while rank not in group_of(comm).job.engine.health(0).gone:
        time.sleep(0.01)


def network_file(folder, *cables):
    links = [{"between": [*ends], "bandwidth": speed} for ends, speed in cables]
    ranks = sorted({name for ends, _ in cables for name in ends})
    (path := folder / "network.json").write_text(json.dumps({"ranks": ranks, "links": links}))
    return path


def sends_through_a_stopped_relay(comm, relay_dies):
    relay = processes_of(comm)[1]
    if comm.rank == 2:
        comm.send(np.zeros(1), 0)
    if comm.rank:
        time.sleep(DEADLINE_S)
    comm.recv(np.zeros(1), 2)
    return closes_while_stopped(comm, relay, np.ones(1), relay_dies)


def suspend(process):
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)


def closes_while_stopped(comm, relay, message, relay_dies):
    suspend(relay)
    comm.send(message, 2)

    def kill_once_closing():
        await_gone(comm, 0)
        relay.kill()

    if relay_dies:
        threading.Thread(target=kill_once_closing).start()
    else:
        comm.timeout = 0.3
    return caught(comm.close)


@pytest.mark.parametrize("relay_dies", [False, True])
def test_close_raises_if_only_a_relay_has_a_message(relay_dies):
    with Processes() as job:
        start_job(job, sends_through_a_stopped_relay, (3, "line:3"), relay_dies)
        (error,) = job.results(only=[0])
    assert type(error) is (allsum.PeerError if relay_dies else allsum.TimeoutError)
    assert error.ranks == [1] if relay_dies else 2 in error.ranks


def sends_into_a_slow_second_hop(rank, network, arrived):
    comm = allsum.init(network, timeout=60)
    message = noise(240_000)
    comm.barrier()
    if comm.rank == 0:
        comm.send(message, 2)
        comm.timeout = 0.4
        with contextlib.suppress(allsum.TimeoutError):
            comm.close()
            assert arrived.exists()
        return
    with contextlib.suppress(allsum.PeerError):
        if comm.rank == 2:
            comm.recv(message, 0)
            arrived.touch()
        comm.close()


@needs_namespaces
def test_close_raises_if_a_relay_still_has_part_of_a_large_message(tmp_path):
    network = network_file(tmp_path, ("ab", "100 Mbit/s"), ("bc", "1 Mbit/s"))
    run_emulated(sends_into_a_slow_second_hop, network, network, tmp_path / "arrived", joined=False)


def sends_to_a_neighbour_through_a_stopped_relay(comm, relay_dies):
    relay = processes_of(comm)[1]
    message = noise(100_000)
    if comm.rank == 2:
        comm.recv(message, 0)
        comm.send(np.zeros(1), 0)
        caught(comm.recv, message, 0)
    if comm.rank:
        time.sleep(DEADLINE_S)
    comm.send(message, 2)
    comm.recv(np.zeros(1), 2)
    return closes_while_stopped(comm, relay, message, relay_dies)


@pytest.mark.parametrize("relay_dies", [False, True])
def test_close_raises_if_a_relay_has_part_of_a_message_to_a_neighbour(relay_dies):
    with Processes() as job:
        network = "complete:3@100Mbit/s"
        start_job(job, sends_to_a_neighbour_through_a_stopped_relay, (3, network), relay_dies)
        (error,) = job.results(only=[0])
    assert type(error) is (allsum.PeerError if relay_dies else allsum.TimeoutError)
    assert error.ranks == [1] if relay_dies else 2 in error.ranks


def closes_after_the_relay_has_died(comm, relay_is_closing):
    relay = processes_of(comm)[1]
    if comm.rank == 1 and relay_is_closing:
        comm.close()
    if comm.rank == 2:
        comm.send(np.zeros(1), 0)
    if comm.rank:
        time.sleep(DEADLINE_S)
    comm.recv(np.zeros(1), 2)
    if relay_is_closing:
        await_gone(comm, 1)
    suspend(relay)
    comm.send(np.ones(1), 2)
    time.sleep(0.4)  # The relay's kernel acknowledges it.
    relay.kill()
    while not group_of(comm).native.fault():
        time.sleep(0.01)
    return caught(comm.close)


@pytest.mark.parametrize("relay_is_closing", [False, True])
def test_close_raises_if_a_relay_has_died_with_a_message(relay_is_closing):
    with Processes() as job:
        start_job(job, closes_after_the_relay_has_died, (3, "line:3"), relay_is_closing)
        (error,) = job.results(only=[0])
    assert (type(error), error.ranks) == (allsum.PeerError, [1])
    assert "rank 1 was relaying" in str(error)


def exchange_between_0_and_2(comm, count):
    if comm.rank in (0, 2):
        sent = comm.send(np.random.default_rng(0).random(count), 2 - comm.rank, wait=False)
        comm.recv(np.zeros(count), 2 - comm.rank)
        sent.result()
    comm.barrier()


def outlasts_a_relay(comm, count, relay_crashes):
    exchange_between_0_and_2(comm, count)
    if comm.rank == 1:
        comm.timeout = 2
    if comm.rank == 1 and relay_crashes:
        time.sleep(2)
        os._exit(0)
    while comm.rank != 1 and not group_of(comm).native.fault():
        time.sleep(0.01)
    comm.close()
    return "closed"


@pytest.mark.parametrize(("network", "count"), [("line:3", 1), ("complete:3@100Mbit/s", 20_000)])
@pytest.mark.parametrize("relay_crashes", [False, True])
def test_a_relay_that_ends_with_no_message_is_no_fault(network, count, relay_crashes):
    with Processes() as job:
        start_job(job, outlasts_a_relay, (3, network), count, relay_crashes)
        assert job.results(only=[0, 2]) == ["closed"] * 2


def recovers_and_then_loses_the_relay(comm):
    relay = processes_of(comm)[1]
    half = comm.split(comm.rank % 2)
    exchange_between_0_and_2(comm, 1)
    if comm.rank == 1:
        time.sleep(DEADLINE_S)
    comm.timeout = 2
    assert 1 in caught(comm.barrier).ranks
    comm.timeout = 60
    comm = comm.recover()
    comm.barrier()
    if comm.rank == 0:
        relay.kill()
    await_gone(comm, 1)
    comm.barrier()
    half.close()
    comm.close()
    return comm.job_ranks


def test_the_death_of_a_relay_that_was_left_out_is_no_fault():
    with Processes() as job:
        start_job(job, recovers_and_then_loses_the_relay, (4, "ring:4"))
        assert job.results(only=[0, 2, 3]) == [(0, 2, 3)] * 3


def sends_over_parallel_cables(rank, network, folder):
    comm = allsum.init(network, timeout=60)
    message = noise(60_000)
    comm.barrier()
    time.sleep(0.5)
    if rank == 1:
        while not (folder / "sent").exists():
            time.sleep(0.01)
        time.sleep(0.4)  # One cable is free again for the request, and the other is not.
        die()
    if rank == 0:
        for _ in range(3):
            comm.send(message, 2)
        (folder / "sent").touch()
        await_gone(comm, 1)
        try:
            comm.close()
        except allsum.PeerError as error:
            assert error.ranks == [1]
            (folder / "raised").touch()
        return
    with contextlib.suppress(allsum.PeerError):
        for _ in range(3):
            comm.recv(message, 0)
        (folder / "arrived").touch()
    time.sleep(1.5)


@needs_namespaces
def test_a_request_that_overtakes_messages_does_not_confirm_them(tmp_path):
    network = network_file(tmp_path, ("ab", "100 Mbit/s"), *[("bc", "1 Mbit/s")] * 2)
    run_emulated(sends_over_parallel_cables, network, network, tmp_path, joined=False)
    assert (tmp_path / "raised").exists() or (tmp_path / "arrived").exists()


def line_with_a_bystander(folder):
    """Rank 0 reaches rank 2 through rank 1, and rank 3 directly."""
    return 4, str(network_file(folder, *[(ends, "1 Gbit/s") for ends in ("ab", "bc", "ad")]))


def leave_a_message_at_the_relay(comm, relay):
    """Return on ranks 0 and 3 only."""
    if comm.rank == 2:
        comm.send(np.zeros(1), 0)
    if comm.rank in (1, 2):
        time.sleep(DEADLINE_S)
    if comm.rank == 0:
        comm.recv(np.zeros(1), 2)
        suspend(relay)
        comm.send(np.ones(1), 2)


def meets_a_mismatch_elsewhere(comm, raises_again):
    pair = comm.subgroup([0, 3]) if comm.rank in (0, 3) else None
    leave_a_message_at_the_relay(comm, relay := processes_of(comm)[1])
    if comm.rank == 3:
        caught(pair.all_reduce, np.ones(3))
        time.sleep(DEADLINE_S)
    time.sleep(0.4)  # The relay's kernel acknowledges it.
    assert type(caught(pair.all_reduce, np.ones(2))) is allsum.MismatchError
    relay.kill()
    if raises_again:
        await_gone(comm, 1)
        assert type(caught(pair.barrier)) is allsum.MismatchError
    return caught(comm.close)


@pytest.mark.parametrize("raises_again", [False, True])
def test_an_error_of_another_group_does_not_hide_a_lost_message(raises_again, tmp_path):
    with Processes() as job:
        network = line_with_a_bystander(tmp_path)
        start_job(job, meets_a_mismatch_elsewhere, network, raises_again)
        (error,) = job.results(only=[0])
    assert (type(error), error.ranks) == (allsum.PeerError, [1])


def outlives_a_bystander(comm, dies_first):
    _, relay, _, bystander = processes_of(comm)
    leave_a_message_at_the_relay(comm, relay)
    if comm.rank == 3:
        time.sleep(DEADLINE_S)
    if dies_first:
        bystander.kill()
        await_gone(comm, 3)
    else:
        threading.Thread(target=lambda: (await_gone(comm, 0), bystander.kill())).start()
    comm.timeout = 3600
    return caught(comm.close)


@pytest.mark.parametrize("dies_first", [False, True])
def test_the_death_of_a_bystander_does_not_hide_a_message_at_a_relay(dies_first, tmp_path):
    with Processes() as job:
        start_job(job, outlives_a_bystander, line_with_a_bystander(tmp_path), dies_first)
        (error,) = job.results(only=[0])
    assert (type(error), error.ranks) == (allsum.PeerError, [3])
    assert "before rank 2 had confirmed it" in str(error)


def outlives_a_bystander_with_a_message_half_sent(comm):
    _, relay, _, bystander = processes_of(comm)
    message = noise(100_000)
    if comm.rank == 2:
        comm.recv(message, 0)
        pending = comm.recv(message, 0, wait=False)
        comm.send(np.zeros(1), 0)
        caught(pending.result)
    if comm.rank:
        time.sleep(DEADLINE_S)
    comm.send(message, 2)
    comm.recv(np.zeros(1), 2)
    suspend(relay)
    comm.send(message, 2)
    bystander.kill()
    await_gone(comm, 3)
    return caught(comm.close)


def test_a_receiver_does_not_confirm_a_message_that_it_gave_up(tmp_path):
    network = network_file(tmp_path, *[(ends, "100 Mbit/s") for ends in ("ab", "bc", "ac", "ad")])
    with Processes() as job:
        start_job(job, outlives_a_bystander_with_a_message_half_sent, (4, str(network)))
        (error,) = job.results(only=[0])
    assert (type(error), error.ranks) == (allsum.PeerError, [3])


def loses_the_relay_unawares(comm, distraction):
    pair = comm.subgroup([0, 3]) if comm.rank == 0 else None
    _, relay, _, bystander = processes_of(comm)
    leave_a_message_at_the_relay(comm, relay)
    if comm.rank == 3:
        time.sleep(DEADLINE_S)
    time.sleep(0.4)  # The relay's kernel acknowledges it.
    if distraction == "another death":
        bystander.kill()
        await_gone(comm, 3)
    else:
        pending = comm.recv(np.zeros(1), 3, wait=False)
    relay.kill()
    await_gone(comm, 1)
    if distraction == "another death":
        assert caught(pair.barrier).ranks == [1]  # Rank 3 of the job.
    while distraction == "a failed receive" and not pending.done():
        time.sleep(0.01)
    return caught(comm.close)


@pytest.mark.parametrize("distraction", ["another death", "a failed receive"])
def test_only_an_error_that_tells_of_a_loss_stands_for_it(distraction, tmp_path):
    with Processes() as job:
        start_job(job, loses_the_relay_unawares, line_with_a_bystander(tmp_path), distraction)
        (error,) = job.results(only=[0])
    assert (type(error), error.ranks) == (allsum.PeerError, [1])


def sends_once_the_second_relay_is_dead(comm):
    sender, _, second_relay, _ = processes_of(comm)
    message = noise(100_000)
    if comm.rank == 0:
        comm.send(message, 3)  # The first of its size is planned.
        sent = comm.send(message, 3, wait=False)
        comm.send(np.zeros(1), 3, tag=1)
        try:
            sent.result()
            comm.close()
        except allsum.PeerError as error:
            return error.ranks
        return None
    if comm.rank == 3:
        comm.recv(message, 0)
        comm.recv(np.zeros(1), 0, tag=1)
        time.sleep(0.3)  # The small message is confirmed.
        suspend(sender)
        comm.recv(message, 0, wait=False)
        time.sleep(0.2)  # Its credit waits for the sender, with the news of the death behind it.
        second_relay.kill()
        time.sleep(1.5)
        sender.resume()
    time.sleep(DEADLINE_S)


def test_a_send_that_finishes_after_its_relay_has_died_is_not_taken_for_delivered():
    with Processes() as job:
        start_job(job, sends_once_the_second_relay_is_dead, (4, "line:4"))
        assert job.results(only=[0]) == [[2]]


def sends_to_a_group_that_is_not_open(comm, is_closed):
    if comm.rank == 0 or (comm.rank == 2 and is_closed):
        pair = comm.subgroup([0, 2])
    if comm.rank == 0:
        pair.send(np.ones(1), 1)
        assert group_of(comm).job.engine.await_receipts([2], 30) == []
    if comm.rank == 2 and is_closed:
        pair.recv(np.zeros(1), 0)
        pair.close()
    comm.barrier()


@pytest.mark.parametrize("is_closed", [False, True])
def test_messages_are_confirmed_before_their_group_is_made_and_after_it_closes(is_closed):
    run(sends_to_a_group_that_is_not_open, (3, "line:3"), is_closed)


def fails_just_after_a_delivery(comm):
    pair = comm.subgroup([0, 2]) if comm.rank != 1 else None
    if comm.rank == 0:
        pair.send(np.ones(1), 1)
    if comm.rank == 2:
        pair.recv(np.ones(1), 0)
        comm.abort()
        time.sleep(1.5)  # A receiver that closes is not waited for.
    while not group_of(comm).native.fault():
        time.sleep(0.001)
    comm.close()


def test_a_relay_that_closes_after_a_fault_stays_for_the_receipts():
    run(fails_just_after_a_delivery, (3, "line:3"))
