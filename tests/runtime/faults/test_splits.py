"""A connection that is reset between live ranks proves no death, so at most one side goes on."""

import contextlib
import ctypes
import os
import socket
import time

import numpy as np
import pytest
from runtime.checks import EVERY, check
from runtime.ranks import caught, context, die, run

import allsum


def own_connections():
    """Return the descriptors of this process's TCP connections, by their two ports."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as s,
        ):
            if s.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET:
                found[frozenset([s.getsockname()[1], s.getpeername()[1]])] = fd
    return found


def reset_between(comm, side, other_side, everyone):
    """Reset, at both ends as a firewall does, each connection between two sets of ranks."""
    connections, ports = own_connections(), np.zeros((32, 2), int)
    ports[: len(connections)] = [sorted(pair) for pair in connections]
    theirs = {
        frozenset(pair) for pair in comm.all_gather(ports)[other_side].reshape(-1, 2).tolist()
    }
    everyone.wait(60)
    if comm.rank in side:
        for pair in connections.keys() & theirs:
            assert ctypes.CDLL(None).connect(connections[pair], bytes(16), 16) == 0  # AF_UNSPEC


def outcome(comm):
    try:
        return comm.recover()
    except allsum.PeerError as error:
        assert "force=True" in str(error)
        return None


def splits(comm, side, everyone):
    others = [rank for rank in range(comm.size) if rank not in side]
    reset_between(comm, side, others, everyone)
    start = time.monotonic()
    error = caught(comm.recv, np.zeros(1), None)
    assert error.at - start < 10
    # A rank may still answer over a connection that is reset a moment later.
    assert ("died or was cut off" if comm.size == 2 else "reset") in str(error)
    survivors = outcome(comm)
    if survivors:
        check(survivors, EVERY, (1000,))
        survivors.close()
    everyone.wait(60)
    if survivors:
        return survivors.job_ranks
    return outcome(comm)  # Trying again, now that the others have finished, changes nothing.


@pytest.mark.parametrize(
    ("place", "side", "going_on"),
    [
        ((2, "line:2"), [1], (0,)),
        ((4, "line:2"), [0, 1], (0, 1)),
        ((4, "line:4"), [0, 1], (0, 1)),
        ((3, "complete:3"), [0], (1, 2)),
    ],
)
def test_only_one_side_of_a_reset_goes_on(place, side, going_on):
    results = run(splits, place, side, context.Barrier(place[0]))
    assert results == [going_on if rank in going_on else None for rank in range(place[0])]


def one_connection_is_reset(comm, everyone):
    reset_between(comm, [0], [1], everyone)
    error = caught(comm.recv, np.zeros(1), None)
    assert error.ranks == [0, 1]
    assert "reset while both ranks were alive" in str(error)
    comm = comm.recover()
    check(comm, EVERY, (30_000,))
    return comm.size


@pytest.mark.parametrize("network", ["ring:4", "star:4"])
def test_ranks_that_can_still_reach_each_other_lose_only_the_link(network):
    assert run(one_connection_is_reset, (4, network), context.Barrier(4)) == [4] * 4


def splits_twice(comm, everyone, majority):
    reset_between(comm, [0, 1], [2, 3, 4], everyone)
    caught(comm.recv, np.zeros(1), None)
    if not (comm := outcome(comm)):
        return None
    reset_between(comm, [0], [1, 2], majority)
    caught(comm.recv, np.zeros(1), None)
    return (comm := outcome(comm)) and comm.job_ranks


def test_each_recovery_needs_a_majority_of_the_group_before_it():
    results = run(splits_twice, (5, "star:5"), context.Barrier(5), context.Barrier(3))
    assert results == [None, None, None, (3, 4), (3, 4)]


def outlives(comm, victims):
    comm.barrier()
    if comm.rank in victims:
        time.sleep(0.3)
        die()
    error = caught(comm.barrier)
    survivors = outcome(comm)
    forced = survivors is None
    survivors = survivors or comm.recover(force=True)
    check(survivors, EVERY, (1000,))
    return survivors.job_ranks, forced, "cut off" in str(error)


def test_force_goes_on_without_a_majority():
    assert run(outlives, (2, "line:2"), [0])[1] == ((1,), True, True)


def test_a_rank_on_the_same_machine_proves_a_death():
    assert run(outlives, (4, "line:2"), [0, 2])[1::2] == [((1, 3), False, False)] * 2
