"""Every collective, compared with NumPy. All ranks make all inputs from one seed."""

import functools

import numpy as np
from numpy.testing import assert_array_equal

FOLDS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def make(seed, shape, dtype):
    """Return data that differs by position, and whose sums and products are exact in any order."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    values = rng.integers(-3, 4, shape)
    return (values + 1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else values).astype(dtype)


def fold(op, arrays):
    total = np.asarray(functools.reduce(FOLDS[op], arrays))
    if op != "avg":
        return total
    if total.dtype.kind == "c":
        return (total.real / len(arrays) + 1j * (total.imag / len(arrays))).astype(total.dtype)
    return (total.astype(np.float32) if total.itemsize == 2 else total) / len(arrays)


def same(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.astype(actual.dtype)
    if actual.dtype.name == "bfloat16":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    assert_array_equal(actual, expected)


def in_shared_memory(comm):
    def hold(array):
        shared = comm.empty(array.shape, array.dtype)
        shared[...] = array
        return shared

    return hold


class Calls:
    """`data[i, j]` is what rank i has for rank j. `hold` puts an array into some memory layout."""

    def __init__(self, comm, data, op="sum", root=0, hold=np.array):
        self.comm, self.data, self.op, self.root, self.hold = comm, data, op, root, hold
        self.me, self.own = comm.rank, data[comm.rank]

    def blank(self, like):
        return self.hold(np.zeros_like(like))

    def all_reduce(self):
        x = self.hold(self.own[0])
        assert self.comm.all_reduce(x, self.op) is x
        same(x, fold(self.op, self.data[:, 0]))

    def reduce(self):
        x = self.comm.reduce(self.hold(self.own[0]), self.root, self.op)
        same(x, fold(self.op, self.data[:, 0]) if self.me == self.root else self.own[0, ...])

    def reduce_scatter(self):
        x = self.hold(self.own)
        out = self.comm.reduce_scatter(x, self.op, out=self.blank(self.own[0]))
        same(out, fold(self.op, self.data[:, self.me]))
        same(x, self.own)

    def broadcast(self):
        same(self.comm.broadcast(self.hold(self.own[0]), self.root), self.data[self.root, 0, ...])

    def all_gather(self):
        out = self.comm.all_gather(self.hold(self.own[0]), out=self.blank(self.own))
        same(out, self.data[:, 0])

    def gather(self):
        out = self.comm.gather(self.hold(self.own[0]), self.root, out=self.blank(self.own))
        if self.me == self.root:
            same(out, self.data[:, 0])
        else:
            assert out is None

    def scatter(self):
        x = self.hold(self.own) if self.me == self.root else None
        out = self.comm.scatter(x, self.root, out=self.blank(self.own[0]) if self.me % 2 else None)
        same(out, self.data[self.root, self.me, ...])

    def all_to_all(self):
        same(
            self.comm.all_to_all(self.hold(self.own), out=self.blank(self.own)),
            self.data[:, self.me],
        )

    def all_to_all_uneven(self):
        def part(source, target):
            whole = self.data[source, target].reshape(-1)
            return whole[: len(whole) * ((2 * source + target) % 4) // 3]

        ranks = range(self.comm.size)
        parts = self.comm.all_to_all([self.hold(part(self.me, rank)) for rank in ranks])
        for rank in ranks:
            same(parts[rank], part(rank, self.me))

    def message(self):
        step, size = self.root + 1, self.comm.size
        sent = self.comm.send(self.hold(self.own[0]), (self.me + step) % size, tag=7, wait=False)
        source = (self.me - step) % size
        same(self.comm.recv(self.blank(self.own[0]), source, tag=7), self.data[source, 0, ...])
        sent.result()

    def barrier(self):
        assert self.comm.barrier() is None


REDUCING = ["all_reduce", "reduce", "reduce_scatter"]
MOVING = [
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "all_to_all",
    "all_to_all_uneven",
    "message",
]
EVERY = [*REDUCING, *MOVING, "barrier"]


def check(comm, names, shape, dtype="i4", seed=0, **options):
    calls = Calls(comm, make(seed, (comm.size, comm.size, *shape), dtype), **options)
    for name in names:
        getattr(calls, name)()
