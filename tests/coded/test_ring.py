"""`Ring` on real processes, which multicast on loopback."""

import math
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.ranks import caught, run

import allsum
from allsum.coded import Ring, multicast, transfer

STRUCT = np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", "g")], align=True)


def value(file, shape, dtype=np.uint8):
    count = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng([file, count]).bytes(count), dtype).reshape(shape)


def check_gather(comm, ring, shape, dtype=np.uint8):
    out = ring.all_gather({file: value(file, shape, dtype) for file in ring.files})
    assert (out.shape, out.dtype) == ((comm.size, *shape), dtype)
    assert out.tobytes() == b"".join(value(f, shape, dtype).tobytes() for f in range(comm.size))


def check_exchange(comm, ring, shape, dtype=np.uint8):
    parts = (comm.size, *shape)
    out = ring.all_to_all({file: value(file, parts, dtype) for file in ring.files})
    assert (out.shape, out.dtype) == (parts, dtype)
    mine = slice(comm.rank, comm.rank + 1)
    assert out.tobytes() == b"".join(
        value(f, parts, dtype)[mine].tobytes() for f in range(comm.size)
    )


def every_layout(comm):
    for load in range(1, comm.size + 1):
        for distance in range(1, max(comm.size // 2, 1) + 1):
            for options in ({}, {"placement": "spread"}, {"coded": False}):
                ring = Ring(comm, load, distance, transport="multicast", **options)
                for name, check in (("all-gather", check_gather), ("all-to-all", check_exchange)):
                    check(comm, ring, (2001,))
                    load_sent = ring.schedule(name).communication_load
                    assert ring.traffic.broadcast_bytes == load_sent * 2002
                    assert ring.traffic.link_bytes == 0


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_every_load_and_distance(size):
    run(every_layout, (size, None))


def cramped(comm):
    """Windows and stripes wrap often, sockets overflow, and reports need several datagrams."""
    multicast._LARGEST_DATAGRAM, multicast._WINDOW_BYTES, transfer._SCRATCH_BYTES = 160, 1500, 0
    for load, distance in ((1, 1), (2, 3), (1, 4)):
        ring = Ring(comm, load, distance, transport="multicast")
        for check in (check_gather, check_exchange):
            check(comm, ring, (901,))
            assert ring.traffic.link_bytes == 0


def test_with_hardly_any_room():
    run(cramped, (8, None))


def cramped_and_busy(comm):
    """A rank reads seldom, and one round of a neighbour's reports fills its socket."""
    multicast._LARGEST_DATAGRAM, multicast._WINDOW_BYTES = 160, 1500
    original, draw = transfer._run, random.Random(comm.rank)

    def run_seldom(group, channel, deadline):
        def work(limit_s, stall_timeout_s):
            time.sleep(draw.uniform(0, 0.03))
            return channel.work(0, stall_timeout_s)

        return original(group, SimpleNamespace(work=work, give_up=channel.give_up), deadline)

    transfer._run = run_seldom
    ring = Ring(comm, 1, 4, transport="multicast")
    check_gather(comm, ring, (901,))
    assert ring.traffic.link_bytes == 0


def test_reports_do_not_crowd_out_repairs():
    run(cramped_and_busy, (8, None))


def torus(comm):
    for shape in ((2, 6), (3, 4), (4, 3)):
        for coded in (True, False):
            ring = Ring(comm, torus=shape, coded=coded, transport="multicast")
            check_gather(comm, ring, (40_001,))
    assert isinstance(caught(check_exchange, comm, ring, (1,)), allsum.InputError)


def test_a_torus():
    run(torus, (12, None))


def types_and_shapes(comm, transport):
    ring = Ring(comm, 2, transport=transport)
    assert ring.transport == transport
    assert ring.files == (comm.rank, (comm.rank + 1) % comm.size)
    for dtype in ("u1", ">i4", "f2", "f8", "c8", "M8[s]", "S3", [("a", "i2"), ("b", "u1")]):
        for shape in ((), (0,), (1,), (3, 0, 2), (7, 5)):
            check_gather(comm, ring, shape, np.dtype(dtype))
            check_exchange(comm, ring, shape, np.dtype(dtype))
    assert ring.all_gather({f: [f, 1.5] for f in ring.files}).tolist()[3] == [3, 1.5]
    table = np.arange(comm.size * 6).reshape(6, comm.size)
    strided = {f: (table + f).T if comm.rank % 2 else (table + f).T.copy() for f in ring.files}
    assert ring.all_to_all(strided).tolist() == [list(table[:, comm.rank] + f) for f in range(5)]
    for dtype in (STRUCT, np.dtype("G")):
        # Each rank has its own rubbish in the padding.
        values = {file: value(comm.rank, (3,), dtype).copy() for file in ring.files}
        for file, array in values.items():
            for part in [array[name] for name in dtype.names or ()] or [array]:
                part[...] = file + 1
        assert (ring.all_gather(values) == np.arange(1, 6).astype(dtype)[:, None]).all()


@pytest.mark.parametrize("transport", ["multicast", "tcp"])
def test_types_and_shapes(transport):
    run(types_and_shapes, (5, None), transport)


def map_reduce(comm):
    def text(file, target):
        return bytes([file, target, 0]) * (file * target % 5) ** 6

    def table(file, target):
        return value(file, ((file + 2 * target) % 4, 3), np.int16)

    for ring in (Ring(comm, 2), Ring(comm, 3, placement="spread", transport="tcp")):
        for make in (text, table):
            mapped = []

            def map_file(file, make=make, mapped=mapped):
                mapped.append(file)
                return [make(file, target) for target in range(comm.size)]

            found = ring.map_reduce(map_file, tuple)
            assert tuple(mapped) == ring.files
            assert repr(found) == repr(tuple(make(file, comm.rank) for file in range(comm.size)))


def test_map_reduce_with_values_of_unequal_length():
    run(map_reduce, (6, "star:3"))


def two_rings(comm):
    half = comm.split(comm.rank % 2)
    rings = [(comm, Ring(comm, 2, 2)), (half, Ring(half)), (comm, Ring(comm, 2, 2))]
    for turn in range(9):
        check_exchange(*rings[turn % 3], (50_000 + turn,))
        assert comm.all_reduce(np.ones(1)) == comm.size


def test_rings_share_a_job_and_a_port():
    run(two_rings, (6, None), variables={"ALLSUM_PORTS": "23900-23920"})


def replanned(comm):
    """The first replan closes the old connections; the second keeps them for the subgroup."""
    rings = [(comm, Ring(comm, 2, transport=transport)) for transport in ("multicast", "tcp")]
    for _ in range(2):
        comm.replan()
        half = comm.split(comm.rank % 2, -comm.rank)
        rings += [(comm, Ring(comm, transport="multicast")), (half, Ring(half))]
        for group, ring in rings:
            check_gather(group, ring, (3000,))
            check_exchange(group, ring, (3000,))


def test_a_ring_outlives_a_replan():
    run(replanned, (4, "star:2"))


def bad_input(comm):
    if comm.rank == 1:
        for options in (
            {"load": 0},
            {"load": 5},
            {"load": "2"},
            {"distance": 3},
            {"placement": "any"},
            {"transport": "udp"},
            {"torus": (2, 3)},
            {"torus": 4},
            {"torus": (2, 2), "load": 2},
        ):
            assert isinstance(caught(Ring, comm, **options), allsum.InputError), options
        assert isinstance(caught(Ring, None), allsum.InputError)
    ring, x = Ring(comm, 2), np.zeros((4, 2))
    if comm.rank == 1:
        for call, *arguments, cause in (
            (ring.all_gather, x, "a dict"),
            (ring.all_gather, {1: x}, "file 2 has no value"),
            (ring.all_gather, {1: x, 2: x, 3: x}, "not 3"),
            (ring.all_gather, {1: x, 2: x[1:]}, "(3, 2)"),
            (ring.all_gather, {1: x, 2: x.astype("f4")}, "float32"),
            (ring.all_gather, {1: None, 2: None}, "objects"),
            (ring.all_gather, {1: x, 2: [[1], [1, 2]]}, "file 2"),
            (ring.all_to_all, {1: x.T, 2: x.T}, "4 ranks"),
            (ring.all_to_all, {1: 0, 2: 0}, "4 ranks"),
            (ring.map_reduce, {}, list, "functions"),
            (ring.map_reduce, lambda _: b"abcd", list, "not bytes"),
            (ring.map_reduce, lambda _: [b""] * 3, list, "3 values"),
            (ring.map_reduce, lambda _: ["a"] * 4, list, "map(1)[0]"),
            (ring.map_reduce, lambda _: [b"", x, x, x], list, "length only"),
        ):
            error = caught(call, *arguments)
            assert isinstance(error, allsum.InputError) and cause in str(error), error
    # Ranks 2 and 3 disagree on file 3.
    error = caught(ring.all_gather, {file: x + (comm.rank == file == 3) for file in ring.files})
    assert isinstance(error, allsum.MismatchError) and "file 3" in str(error)
    check_gather(comm, ring, (9,))
    ring.close()
    assert isinstance(caught(check_gather, comm, ring, (9,)), allsum.InputError)


def test_bad_input_sends_nothing_and_the_ring_goes_on():
    run(bad_input, (4, None))


def mismatches(comm):
    odd = comm.rank == 2
    for differ, shown in (
        (lambda c: Ring(c, 1 + odd), "load=2"),
        (lambda c: Ring(c, coded=not odd), "coded=False"),
        (lambda c: check_gather(c, Ring(c), (2, 3) if odd else (3, 2)), "(2, 3)"),
        (lambda c: check_gather(c, Ring(c), (4,), "i4" if odd else "f4"), "int32"),
        (lambda c: check_gather(c, [Ring(c), Ring(c)][odd], (4,)), "ring"),
        (lambda c: (check_gather if odd else check_exchange)(c, Ring(c), (4,)), "all-to-all"),
        (lambda c: c.barrier() if odd else Ring(c), "barrier"),
        (lambda c: Ring(c).map_reduce(lambda _: [b"" if odd else np.ones(1)] * 4, list), "float64"),
    ):
        error = caught(differ, comm.subgroup(range(4)))
        assert isinstance(error, allsum.MismatchError) and shown in str(error), error


def test_ranks_that_disagree_all_raise():
    run(mismatches, (4, None))
