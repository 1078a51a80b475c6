"""The same bits: from a given network, and in the reproducible mode from anywhere."""

import functools
import hashlib
import random
import time

import ml_dtypes
import numpy as np
import pytest
from runtime.ranks import run

MODE = {"ALLSUM_REPRODUCIBLE": "1"}
SIX = [f"r{rank}" for rank in range(6)]
INTERLEAVED = {
    "ranks": SIX,
    "machines": {"even": SIX[::2], "odd": SIX[1::2]},
    "links": [{"between": ["even", "odd"], "bandwidth": "1 Gbit/s"}],
}
PLACES = {
    "one machine": None,
    "three machines": "star:3",
    "interleaved": INTERLEAVED,
    "ring": "ring:6",
    "far apart": "complete:6@10Gbit/s,latency=5ms",
}


def ill_conditioned(shape, dtype, seed=0):
    """Return numbers of such different sizes that every order of adding gives other bits."""
    rng, spread = np.random.default_rng(seed), 3 if np.dtype(dtype) == np.float16 else 6
    real, imaginary = rng.normal(size=(2, *shape)) * 10 ** rng.uniform(-spread, spread, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def in_order(op, arrays):
    wide = arrays.astype(np.float32) if arrays.itemsize == 2 else arrays
    total = functools.reduce({"prod": np.multiply, "min": np.minimum}.get(op, np.add), wide)
    return (total / len(arrays) if op == "avg" else total).astype(arrays.dtype)


def check_order(comm, count, dtype, op="sum"):
    data = ill_conditioned((comm.size, comm.size, count), dtype)
    own, expected = data[comm.rank], in_order(op, data)
    assert comm.all_reduce(own.copy(), op).tobytes() == expected.tobytes()
    assert comm.reduce_scatter(own, op).tobytes() == expected[comm.rank].tobytes()
    for root in (0, comm.size // 2, comm.size - 1):
        found = comm.reduce(own.copy(), root, op)
        assert found.tobytes() == (expected if comm.rank == root else own).tobytes()


def adds_in_order(comm):
    for count in (1, 1, 50, 1500, 20_001):
        for dtype in (np.float32, ml_dtypes.bfloat16):
            check_order(comm, count, dtype)
    for count in (3, 9001):
        for dtype in (np.float16, np.float64, np.complex64):
            check_order(comm, count, dtype)
        for op in ("avg", "prod", "min"):
            check_order(comm, count, np.float64, op)
        check_order(comm.split(comm.rank < 2, -comm.rank), count, np.float32)


@pytest.mark.parametrize("network", PLACES.values(), ids=PLACES)
def test_the_mode_adds_from_the_first_rank_to_the_last(network):
    run(adds_in_order, (6, network), variables=MODE)


def test_the_mode_overrules_a_forced_algorithm():
    variables = MODE | {"ALLSUM_ALGORITHM": "ring"}
    run(check_order, (4, "ring:4"), 5000, np.float32, variables=variables)


def test_without_the_mode_these_numbers_do_show_the_order():
    with pytest.raises(AssertionError, match="tobytes"):
        run(check_order, (4, "ring:4"), 5000, np.float32)


def digests(comm, seed):
    counts, found = [2, 300, 3000, 100_000] * 2, set()
    random.Random(seed).shuffle(counts)
    for count in counts:
        x = ill_conditioned((count,), np.float32, comm.rank)
        time.sleep(random.Random(f"{seed} {count} {comm.rank}").uniform(0, 0.005))
        found.add(hashlib.sha256(comm.all_reduce(x)).hexdigest())
    return found


def test_a_given_network_gives_the_same_bits_whatever_came_before():
    starts = [run(digests, (5, "ring:5"), seed) for seed in range(3)]
    assert len(set().union(*(found for start in starts for found in start))) == 4
