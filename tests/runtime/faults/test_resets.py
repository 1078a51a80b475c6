"""A connection that is reset is resumed, and the port that allows it keeps strangers out."""

import contextlib
import os
import random
import socket
import threading
import time

import numpy as np
import psutil
import pytest
from runtime.checks import EVERY, check
from runtime.ranks import Died, Processes, caught, context, die, free_address, run
from runtime.resets import own_connections, refuse_redials, reset, reset_all, reset_between

import allsum
from allsum.runtime.communicator import group_of
from allsum.runtime.transport import healer

SETTINGS = {
    "plain": {},
    "tls": {"ALLSUM_ENCRYPT": "always", "ALLSUM_TOKEN": "a token for a test of resets"},
    "threads": {"ALLSUM_IO_THREADS": "2"},
}


@contextlib.contextmanager
def resetting(seed):
    """Reset this rank's connections now and then. Yield a list that grows each time."""
    rng, stop, resets = random.Random(seed), threading.Event(), []

    def again_and_again():
        while not stop.wait(rng.uniform(0.03, 0.15)):
            if count := reset_all():
                resets.append(count)

    thread = threading.Thread(target=again_and_again)
    thread.start()
    try:
        yield resets
    finally:
        stop.set()
        thread.join()


def calls_through_resets(comm):
    x = np.random.default_rng(comm.rank).standard_normal(400_001).astype("f4")
    bits, seed = comm.all_reduce(x.copy()).tobytes(), 0
    with resetting(comm.rank) if comm.rank % 2 else contextlib.nullcontext([]) as resets:
        while comm.all_reduce(np.array([len(resets)]), "max")[0] < 5:
            assert comm.all_reduce(x.copy()).tobytes() == bits
            check(comm, EVERY, (30_001,), seed=(seed := seed + 1))
    comm.close()


@pytest.mark.parametrize(
    ("place", "settings"),
    [
        ((2, "line:2"), "plain"),
        ((2, "line:2@100Gbit/s"), "plain"),
        ((4, "line:4"), "plain"),
        ((4, "line:2"), "tls"),
        ((2, "rails:2x2"), "threads"),
    ],
)
def test_calls_keep_their_bits_through_resets(place, settings):
    run(calls_through_resets, place, variables=SETTINGS[settings])


def streams_messages(comm):
    sizes = np.random.default_rng(0).choice([3, 2000, 40_000, 300_000], 100_000)
    x = np.empty(sizes.max(), "i4")
    if comm.rank == 0:
        with resetting(0) as resets:
            for number, size in enumerate(sizes):
                x[:size] = np.arange(size) + number
                x[0] = last = len(resets) >= 6
                comm.send(x[:size], 1)
                x[:size] = -1  # What has to be resent must not come from here.
                if last:
                    break
        return comm.close()
    for number, size in enumerate(sizes):
        comm.recv(x[:size], 0)
        assert (x[1:size] == np.arange(1, size) + number).all()
        if x[0]:
            return comm.close()


@pytest.mark.parametrize("settings", ["plain", "tls"])
def test_no_message_is_lost_doubled_or_changed(settings):
    run(streams_messages, (2, "line:2"), variables=SETTINGS[settings])


def under_torch():
    import torch
    import torch.distributed as dist

    for step in range(4):
        x = torch.arange(400_000.0) + dist.get_rank() + step
        work = dist.all_reduce(x, async_op=True)
        if dist.get_rank() == step % 2:
            reset_all()
        work.wait()
        assert torch.equal(x, 2 * (torch.arange(400_000.0) + step) + 1)


def test_torch_sees_nothing_of_a_reset(torch_ranks):
    torch_ranks(under_torch, 2, network="line:2")


def goes_round(comm, everyone):
    x = np.random.default_rng(comm.rank).standard_normal(300_000).astype("f4")
    bits = comm.all_reduce(x.copy()).tobytes()
    refuse_redials()
    reset_between(comm, [0], [1], everyone)
    for _ in range(2):
        assert comm.all_reduce(x.copy()).tobytes() == bits
        check(comm, EVERY, (30_000,))
    comm.close()


@pytest.mark.parametrize("place", [(4, "ring:4"), (3, "star:3"), (4, "line:2")])
def test_a_connection_that_cannot_be_redialled_goes_through_other_ranks(place):
    run(goes_round, place, context.Barrier(place[0]))


def outlives_its_relay(comm, everyone):
    refuse_redials()
    reset_between(comm, [0], [1], everyone)
    check(comm, ["all_to_all", "barrier"], (10,))
    if comm.rank == 2:  # On a switch, it alone can relay between the other two.
        return comm.close()
    time.sleep(0.5)
    if comm.rank == 0:
        comm.send(np.arange(500_000), 1)
    else:
        assert (comm.recv(np.empty(500_000, int), 0) == np.arange(500_000)).all()
    return comm.close()


def test_a_rank_that_closes_stays_while_it_carries_a_tunnel():
    run(outlives_its_relay, (3, "star:3"), context.Barrier(3))


def leaves_before_its_lane_is_back(comm, everyone, left, witness_stays):
    healer._REDIAL_S = 60  # As on a busy machine, the lane does not yet count as down.
    job = group_of(comm).job
    refuse_redials()
    reset_between(comm, [0], [1], everyone)
    time.sleep(0.3)  # Each end hears through rank 2 that the other is alive.
    if comm.rank == 1:
        assert witness_stays or left[2].wait(60)
        job.close(finish=False)
    while comm.rank == 2 and 0 not in job.engine.health(0).gone:
        time.sleep(0.01)
    if comm.rank == 2 and witness_stays:
        assert left[0].wait(60)
    try:
        comm.close()
    finally:
        left[comm.rank].set()


@pytest.mark.parametrize("witness_stays", [False, True])
def test_close_does_not_wait_for_a_rank_that_left_during_a_reset(witness_stays):
    arguments = context.Barrier(3), [context.Event() for _ in range(3)], witness_stays
    variables = {"ALLSUM_LINK_TIMEOUT": "10"}
    run(leaves_before_its_lane_is_back, (3, "star:3"), *arguments, variables=variables)


def closes_last(comm, everyone, left):
    healer._REDIAL_S = 60
    refuse_redials()
    reset_between(comm, [0], [1], everyone)
    time.sleep(0.3)
    assert comm.rank == 2 or left[comm.rank + 1].wait(60)
    try:
        group_of(comm).job.close(finish=comm.rank != 1)
    finally:
        left[comm.rank].set()


def test_close_does_not_wait_for_a_rank_that_left_unheard_before_it_began():
    arguments = context.Barrier(3), [context.Event() for _ in range(3)]
    run(closes_last, (3, "star:3"), *arguments, variables={"ALLSUM_LINK_TIMEOUT": "10"})


def outlasts_its_tunnel_and_its_peer(comm, everyone, left):
    refuse_redials()
    reset_between(comm, [0, 1], [3], everyone)
    comm.barrier()
    everyone.wait(60)
    assert comm.rank == 2 or left[2 if comm.rank == 3 else 3].wait(60)
    try:
        group_of(comm).job.close(finish=comm.rank < 2)
    finally:
        left[comm.rank].set()


def test_two_ranks_with_tunnels_to_one_that_left_do_not_wait_for_it():
    arguments = context.Barrier(4), [context.Event() for _ in range(4)]
    variables = {"ALLSUM_LINK_TIMEOUT": "10"}
    run(outlasts_its_tunnel_and_its_peer, (4, "star:4"), *arguments, variables=variables)


def pauses_while_others_close(comm, everyone):
    paused = psutil.Process(int(comm.all_gather([os.getpid()])[1, 0]))
    pair = comm.subgroup([1, 2]) if comm.rank in (1, 2) else None
    refuse_redials()
    reset_between(comm, [0], [1], everyone)
    comm.barrier()  # The lane is in a tunnel.
    everyone.wait(60)
    if comm.rank == 2:
        paused.suspend()
        threading.Timer(3, paused.resume).start()
    else:
        time.sleep(0.2 if comm.rank == 0 else 0.5)
    if pair:
        pair.barrier()
    comm.close()


def test_a_paused_rank_behind_a_tunnel_is_not_given_up_when_others_close():
    run(pauses_while_others_close, (4, "star:4"), context.Barrier(4))


def dies_while_tunnelled(comm, everyone, victim):
    refuse_redials()
    reset_between(comm, [0], [1], everyone)
    check(comm, EVERY, (1000,))
    everyone.wait(60)
    if comm.rank == victim:
        die()
    assert caught(comm.barrier).ranks == [victim]
    comm = comm.recover()
    check(comm, EVERY, (30_000,))
    return comm.size


@pytest.mark.parametrize("victim", [1, 2])
def test_the_death_of_a_tunnels_end_or_relay_is_named(victim):
    results = run(dies_while_tunnelled, (4, "complete:4"), context.Barrier(4), victim)
    assert [isinstance(each, Died) or each for each in results].count(3) == 3


def loses_a_rail_to_a_stopped_rank(comm):
    other = psutil.Process(int(comm.all_gather([os.getpid()])[1, 0]))
    if comm.rank == 0:
        other.suspend()
        with own_connections() as connections:
            reset(connections.popitem()[1])
        time.sleep(3)
        other.resume()
    check(comm, EVERY, (30_000,))
    comm.close()


def test_a_stopped_rank_is_not_cut_off_while_one_of_its_links_works():
    run(loses_a_rail_to_a_stopped_rank, (2, "rails:2x2"), variables={"ALLSUM_LINK_TIMEOUT": "1"})


def meets_strangers(comm):
    me = psutil.Process()
    ports = comm.all_gather(
        [each.laddr.port for each in me.net_connections("tcp") if not each.raddr]
    )
    files = me.num_fds()
    with contextlib.ExitStack() as strangers:
        for index in range(400 * comm.rank):
            stranger = socket.create_connection(("127.0.0.1", int(ports[0, 0])))
            strangers.enter_context(stranger).sendall(os.urandom(index % 3 * 50))
        if comm.rank:
            assert stranger.recv(6) == b"allsum"  # So it has accepted them all.
        comm.barrier()
        assert comm.rank or me.num_fds() < files + 150
        if comm.rank:
            reset_all()
        check(comm, EVERY, (30_000,))


def test_strangers_at_the_port_do_no_harm_and_hold_little():
    run(meets_strangers, (2, "line:2"))


def listens(comm):
    return [each for each in psutil.Process().net_connections("tcp") if not each.raddr]


def test_no_port_stays_open_without_healing_or_on_one_machine():
    assert run(listens, (2, "line:2"), variables={"ALLSUM_HEAL": "0"}) == [[], []]
    assert run(listens, (2, None)) == [[], []]


def takes_the_port_of_a_job_that_is_closing(comm):
    job = group_of(comm).job
    comm.barrier()
    job.engine.close()
    job._healer._thread.join()
    refuse_redials()
    job.close(finish=False)


def test_a_port_can_be_taken_back_while_its_job_closes():
    run(takes_the_port_of_a_job_that_is_closing, (2, "line:2"))


def joins(rank, address):
    return caught(allsum.init, "line:2", rank=rank, size=2, address=address)


def test_healing_is_on_for_all_ranks_or_for_none():
    address = free_address()
    with Processes() as job:
        for rank in range(2):
            job.start(joins, rank, address, variables={"ALLSUM_HEAL": str(rank)})
        for error in job.results():
            assert isinstance(error, allsum.InputError)
            assert "ALLSUM_HEAL" in str(error)
