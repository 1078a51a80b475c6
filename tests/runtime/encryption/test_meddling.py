"""Encrypted jobs on loopback: they sum, and wrong keys, settings or bits end in clear errors."""

import contextlib
import select
import socket
import threading

import numpy as np
import pytest
from runtime.checks import EVERY, check
from runtime.ranks import RING, Processes, caught, context, free_address, run

import allsum
from allsum.runtime import system
from allsum.runtime.transport import connector

ALWAYS = {"ALLSUM_ENCRYPT": "always", "ALLSUM_COMPRESS": "off"}


def sums(comm, encrypted):
    for count in (3, 300_000):
        check(comm, EVERY, (count,))
    assert {link.encrypted for link in comm.stats()} == {encrypted}


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_every_collective_with_relays(mode):
    run(sums, RING, mode == "always", variables={"ALLSUM_ENCRYPT": mode})


def refused_by_all(rank, address):
    return caught(allsum.init, "line:3", 60, rank=rank, size=3, address=address)


@pytest.mark.parametrize("modes", ["always never always", "never auto auto"])
def test_mixed_settings_are_named(modes):
    address, (first, second, _) = free_address(), modes.split()
    with Processes() as job:
        for rank, mode in enumerate(modes.split()):
            job.start(refused_by_all, rank, address, variables={"ALLSUM_ENCRYPT": mode})
        for error in job.results():
            assert type(error) is allsum.InputError
            assert f"ALLSUM_ENCRYPT is {first} on rank 0, but {second} on rank" in str(error)


def test_a_wrong_token_is_named():
    address = free_address()
    with Processes() as job:
        for rank in range(2):
            job.start(refused_by_all, rank, address, variables=ALWAYS | {"ALLSUM_TOKEN": str(rank)})
        (error,) = job.results(only=[1])
    assert type(error) is allsum.InputError and "same ALLSUM_TOKEN" in str(error)


def flipping_proxy(target, place):
    """Return an address that leads to `target`, and flips a bit of this byte on the way there."""
    server = socket.create_server(("127.0.0.1", 0))

    def carry(near):
        with near, contextlib.suppress(OSError), socket.create_connection(target) as far:
            passed = 0
            while data := bytearray(
                (source := select.select([near, far], [], [])[0][0]).recv(9999)
            ):
                if source is near:
                    if 0 <= place - passed < len(data):
                        data[place - passed] ^= 4
                    passed += len(data)
                (far if source is near else near).sendall(data)

    def serve():
        while True:
            threading.Thread(target=carry, args=server.accept()[:1], daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return server.getsockname()


def sends_through_a_flip(rank, address, both):
    def by_proxy(pair, prepare=connector.prepare):
        return prepare(pair._replace(port=flipping_proxy(pair[:2], 100_000)[1]))

    connector.prepare = by_proxy
    comm = allsum.init("line:2", 60, rank=rank, size=2, address=address)
    error = caught(comm.all_reduce, np.ones(1 << 20, np.float32))
    both.wait(60)  # The sender hears the cause when it redials, so the receiver must be there.
    return error


def test_a_flipped_bit_fails_the_call():
    address, both = free_address(), context.Barrier(2)
    with Processes() as job:
        for rank in range(2):
            job.start(sends_through_a_flip, rank, address, both, variables=ALWAYS)
        for error in job.results():
            assert type(error) is allsum.PeerError and "altered" in str(error), error


def meets_through_a_flip(rank, address):
    address = flipping_proxy(address, 5000) if rank else address
    system.kernel_id = lambda: (
        "k" * 10_000
    )  # So that the flip is in a message, after TLS has begun.
    return caught(allsum.init, "line:2", 60, rank=rank, size=2, address=address)


def test_a_flipped_bit_fails_start_up():
    address = free_address()
    with Processes() as job:
        for rank in range(2):
            job.start(meets_through_a_flip, rank, address, variables=ALWAYS)
        for error in job.results():
            assert type(error) is allsum.PeerError and "altered" in str(error), error
