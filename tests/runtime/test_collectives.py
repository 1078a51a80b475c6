import hashlib
import itertools
import mmap
import random
import resource
import threading
import time

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from runtime.checks import EVERY, check, make
from runtime.ranks import RING, caught, free_address, run

import allsum

COUNTS = [0, 1, 2, 4, 257, 513, 20_001, 150_007]


def every_size(comm):
    for seed, count in enumerate(COUNTS):
        check(comm, EVERY, (count,), seed=seed, root=seed % 2 * (comm.size - 1))
    check(comm, EVERY, ())
    check(comm, EVERY, (3, 0, 2))
    return comm.rank, comm.size


def random_network(seed):
    """One-way, uneven and parallel links, with two switches and a machine."""
    rng = random.Random(seed)
    ranks, nodes = list("abcde"), list("abcdest")
    pairs = [*itertools.pairwise([*nodes, "a"]), *(rng.sample(nodes, 2) for _ in range(6))]
    links = [
        ({"between": [a, b]} if rng.random() < 0.5 else {"from": a, "to": b})
        | {"bandwidth": f"{rng.choice([1, 2, 5, 10])} Gbit/s"}
        for a, b in [*pairs, pairs[1]]
    ]
    return {"ranks": ranks, "switches": ["s", "t"], "machines": {"m": ["a", "d"]}, "links": links}


@pytest.mark.parametrize(
    "place",
    [
        *((size, None) for size in (1, 2, 3, 5)),
        (2, "line:2"),
        (3, "complete:3"),
        (5, "ring:5"),
        (4, "cycle:4"),
        (4, "line:4"),
        (7, "star:7"),
        (8, "hypercube:3"),
        (6, "line:3"),
        *((5, random_network(seed)) for seed in range(3)),
    ],
    ids=lambda place: f"{place[0]}-{'random' if isinstance(place[1], dict) else place[1]}",
)
def test_every_collective_at_every_size(place):
    assert run(every_size, place) == [(rank, place[0]) for rank in range(place[0])]


def test_the_ring_algorithm():
    run(every_size, (5, "complete:5"), variables={"ALLSUM_ALGORITHM": "ring"})


def views(comm):
    surroundings = []

    def in_sentinels(select, grow):
        def hold(array):
            base = np.full(grow(array.shape), 77, array.dtype)
            view = select(base)
            view[...] = array
            surroundings.append((base, view))
            return view

        return hold

    layouts = [
        in_sentinels(lambda base: base[..., 1], lambda shape: (*shape, 3)),
        in_sentinels(lambda base: base[1:-1].T, lambda shape: (shape[-1] + 2, *shape[-2::-1])),
        in_sentinels(lambda base: base[::-2], lambda shape: (2 * shape[0], *shape[1:])),
        in_sentinels(lambda base: base[..., 2:], lambda shape: (*shape[:-1], shape[-1] + 2)),
    ]
    for shift, shape in itertools.product(range(len(layouts)), [(3, 2), (301, 257)]):
        # Ranks differ in layout: elements pair by index.
        check(comm, EVERY, shape, "i8", root=1, hold=layouts[(comm.rank + shift) % len(layouts)])
        while surroundings:
            base, view = surroundings.pop()
            view[...] = 77
            assert (base == 77).all()

    def unaligned(array):
        view = np.zeros(array.nbytes + 1, "u1")[1:].view(array.dtype).reshape(array.shape)
        view[...] = array
        return view

    check(comm, EVERY, (50_001,), "f8", hold=unaligned)


def test_views_give_the_right_answer_and_leave_their_gaps_alone(place):
    run(views, place)


def aliases(comm):
    for count in (3, 100_000):
        data = make(count, (comm.size, comm.size, count), "i4")
        x = data[comm.rank].copy()
        assert_array_equal(comm.all_to_all(x, out=x), data[:, comm.rank])
        for rows in (np.arange(comm.size), np.zeros(comm.size, int)):
            x = data[comm.rank].copy()
            comm.all_gather(x[rows[comm.rank]], out=x)
            assert_array_equal(x, data[np.arange(comm.size), rows])
            x = data[comm.rank].copy()
            out = comm.reduce_scatter(x, out=x[rows[comm.rank]])
            assert_array_equal(out, data[:, comm.rank].sum(0, "i4"))


def test_the_output_may_overlap_the_input(place):
    run(aliases, place)


def refusals(comm):
    x, frozen = np.ones(4), np.ones(4)
    frozen.flags.writeable = False
    repeated = as_strided(x, (2, 3), (8, 8))
    for cause, function, arguments, options in [
        ("read-only", comm.all_reduce, [frozen], {}),
        ("read-only", comm.recv, [frozen, 0], {}),
        ("share memory", comm.all_reduce, [repeated], {}),
        ("share memory", comm.all_gather, [x], {"out": as_strided(x, (4, 4), (0, 8))}),
        ("not list", comm.all_reduce, [[1, 2]], {}),
        ("unknown op 'mean'", comm.all_reduce, [x, "mean"], {}),
        ("Python objects", comm.all_gather, [np.array([None])], {}),
        ("not defined for >f8", comm.all_reduce, [x.astype(">f8")], {}),
        ("no rank 4", comm.broadcast, [x, 4], {}),
        ("no rank -1", comm.send, [x, -1], {}),
        ("no rank -1", comm.recv, [x, -1], {}),
        ("whole number", comm.reduce, [x, "zero"], {}),
        ("whole number", comm.send, [x, 0, 1.5], {}),
        ("shape is (3,)", comm.reduce_scatter, [x[:3]], {}),
        ("shape (4, 4)", comm.all_gather, [x], {"out": x}),
        ("list of 4", comm.all_to_all, [[x, x]], {}),
        ("distinct", comm.subgroup, [[0, 0, 1, 2, 3]], {}),
    ]:
        error = caught(function, *arguments, **options)
        assert isinstance(error, allsum.InputError), error
        assert cause in str(error), error
    assert_array_equal(comm.broadcast(frozen if comm.rank == 0 else x * 0), 1)
    return comm.completed_calls


def test_bad_calls_are_refused_and_the_group_goes_on():
    assert run(refusals, RING) == [1] * 4


def tagged(comm):
    sizes = [0, 5, 100_000, 7, 300_000]
    if comm.rank == 0:
        sent = [
            comm.send(make([abs(tag), i], (n,), "i4"), 2, tag, wait=False)
            for tag in (-1, 2**40)
            for i, n in enumerate(sizes)
        ]
        assert [future.result() for future in sent] == [None] * len(sent)
        arrivals = [int(comm.recv(np.empty((), int), None)) for _ in range(3)]
        assert sorted(arrivals) == [1, 2, 3]
        return
    if comm.rank == 2:
        for tag, (i, n) in itertools.product((2**40, -1), enumerate(sizes)):
            assert_array_equal(
                comm.recv(np.empty(n, "i4"), 0, tag), make([abs(tag), i], (n,), "i4")
            )
    comm.send(comm.rank, 0)


def test_messages_match_by_tag_in_the_order_sent(place):
    run(tagged, place)


def flood_of_messages(comm):
    count = 3000
    if comm.rank == 0:
        for future in [comm.send(np.full(200, i), 2, wait=False) for i in range(count)]:
            future.result()
    elif comm.rank == 2:
        time.sleep(0.3)
        assert [comm.recv(np.empty(200, int), 0)[-1] for _ in range(count)] == list(range(count))
    check(comm, EVERY, (1000,))


def test_more_small_messages_than_the_eager_allowance(place):
    run(flood_of_messages, place)


def starved_of_allowance(comm):
    """Unreceived messages use up the allowance, so short streams must ask for credit."""
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    sizes = [60_000] * 20 + [2000] * 40
    sent = [comm.send(np.zeros(n, "u1"), rank, wait=False) for rank in others for n in sizes]
    check(comm, [name for name in EVERY if name != "message"], (10_000,))
    for rank, n in itertools.product(others, sizes):
        comm.recv(np.empty(n, "u1"), rank)
    for future in sent:
        future.result()


def test_collectives_need_no_eager_allowance():
    run(starved_of_allowance, RING)


def large_send_waits(comm):
    if comm.rank == 0:
        future = comm.send(np.ones(1 << 20), 2, wait=False)
        assert caught(future.result, timeout=0.2).ranks == []
        assert not future.done()
    comm.barrier()
    if comm.rank == 2:
        assert comm.recv(np.empty(1 << 20), 0).all()


def test_a_large_send_waits_for_its_receive_and_exit_waits_for_it(place):
    run(large_send_waits, place)


def splits(comm):
    pair = comm.split(comm.rank % 2, key=-comm.rank)
    assert pair.job_ranks == (comm.rank % 2 + 2, comm.rank % 2)
    three = comm.split(None if comm.rank == 1 else 5)
    assert (three is None) == (comm.rank == 1)
    groups = [pair, pair.split(pair.rank), *([three, three.split(0, -three.rank)] if three else [])]
    for group, count in itertools.product(groups, (3, 70_000)):
        check(group, EVERY, (count,), "f4", op="avg", root=group.size - 1)
    pair.close()
    assert isinstance(caught(pair.barrier), allsum.InputError)
    check(comm, EVERY, (5,))


def test_split(place):
    run(splits, place)


def in_flight(comm):
    groups = [comm, comm.split(comm.rank // 2), comm.split(comm.rank % 2), comm.split(0)]
    failures = []

    def work(group, seed):
        try:
            counts = np.random.default_rng(seed).choice([1, 3000, 200_000], 12)
            data = [make([seed, i], (group.size, n), "i8") for i, n in enumerate(counts)]
            futures = [group.all_reduce(each[group.rank].copy(), wait=False) for each in data]
            check(group, EVERY, (30_000,), seed=seed)
            for each, future in reversed(list(zip(data, futures, strict=True))):
                assert_array_equal(future.result(), each.sum(0))
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(g, seed)) for seed, g in enumerate(groups)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


def test_calls_and_groups_in_flight_from_several_threads(place):
    run(in_flight, place)


def progress_unattended(comm):
    x = np.full(500_000, comm.rank + 1)
    comm.all_reduce(x.copy(), wait=False)  # Nobody holds its array or its future.
    future = comm.all_reduce(x, wait=False)
    while not future.done():
        time.sleep(0.01)
    assert (x == 10).all()


def test_a_call_finishes_with_nobody_waiting(place):
    run(progress_unattended, place)


def digest(comm, seed):
    rng = np.random.default_rng(comm.rank)
    hashes = []
    for count in (50, 200_000):
        x = (rng.standard_normal(count) * 10.0 ** rng.integers(-6, 6, count)).astype("f4")
        time.sleep(random.Random(seed * 10 + comm.rank).random() * 0.02)
        hashes.append(hashlib.sha256(comm.all_reduce(x)).hexdigest())
    return tuple(hashes)


@pytest.mark.parametrize("place", [(5, None), (6, "star:3"), (5, random_network(0))])
def test_all_ranks_and_all_runs_get_the_same_bits(place):
    assert len({hashes for seed in range(3) for hashes in run(digest, place, seed)}) == 1


def test_a_saved_plan_is_the_one_that_runs(tmp_path):
    path = tmp_path / "plan.json"
    allsum.plan("complete:4", algorithm="ring").save(path)
    ring = run(digest, (4, "complete:4"), 0, variables={"ALLSUM_ALGORITHM": "ring"})
    assert run(digest, (4, None), 0, plan=path) == ring
    assert run(digest, (4, None), 0, variables={"ALLSUM_PLAN": str(path)}) == ring
    assert run(digest, (4, "complete:4"), 0) != ring


def scratch(comm):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    comm.all_reduce(np.ones(1 << 16))
    comm.all_to_all(np.ones((comm.size, 1 << 14)))
    x, y = (np.full((comm.size, 6 << 20), comm.rank, "f8") for _ in range(2))
    before = peak()
    if comm.rank == 1:
        time.sleep(0.5)  # The others must not pile their data up here meanwhile.
    comm.all_reduce(x[:, ::2])
    comm.all_to_all(x, out=y)
    comm.all_reduce(x)
    assert (x[0, :2] == [24, 6]).all()
    return peak() - before


@pytest.mark.unsanitized
def test_scratch_memory_is_bounded(place):
    assert max(run(scratch, place)) < 64 << 20


def over_4_gib(comm, x):
    count, period = len(x), 251 * 4096
    wave = np.arange(period) % 251

    def rows(x):
        return [x[start : start + period] for start in range(0, count, period)]

    for expected, call in (
        (3 * wave, lambda: comm.all_reduce(x)),
        (2 * wave, lambda: comm.broadcast(x, 1)),
        (wave, lambda: comm.recv(x, 0) if comm.rank else comm.send(x, 1)),
    ):
        own, expected = (wave * (comm.rank + 1)).astype("u1"), expected.astype("u1")
        for row in rows(x):
            row[:] = own[: len(row)]
        call()
        assert all(np.array_equal(row, expected[: len(row)]) for row in rows(x))


def over_4_gib_both_ways(comm, address):
    x = np.empty(2**32 + 5, "u1")
    over_4_gib(comm, x)
    with allsum.init("line:2@100Gbit/s", rank=comm.rank, size=2, address=address) as apart:
        over_4_gib(apart, x)


@pytest.mark.unsanitized
def test_buffers_over_4_gib():
    if psutil.virtual_memory().available < 11 << 30:
        pytest.skip("needs 11 GiB of free memory")
    run(over_4_gib_both_ways, (2, None), free_address())


def broadcasts_from_read_only_memory(comm):
    for count in (8, 200_000):
        frozen = np.frombuffer(mmap.mmap(-1, count, prot=mmap.PROT_READ), "u1")
        for source in (frozen, np.broadcast_to(frozen[0], count)):
            assert not comm.broadcast(source if comm.rank == 1 else np.ones(count, "u1"), 1).any()


def test_a_broadcast_never_writes_to_its_root(place):
    run(broadcasts_from_read_only_memory, place)
