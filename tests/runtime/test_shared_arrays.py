import gc
import os
import resource
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from lab.support import is_alive
from numpy.testing import assert_array_equal
from runtime.checks import EVERY, REDUCING, check, in_shared_memory, make
from runtime.ranks import MACHINES, Died, caught, die, run

import allsum


def heaps_mapped():
    """Return how many files of shared memory this process has mapped."""
    with open("/proc/self/maps") as maps:
        return len({line.split()[4] for line in maps if "memfd:" in line})


def every_size(comm):
    comm.barrier()
    before = heaps_mapped()
    for seed, count in enumerate([0, 3, 1023, 1024, 1025, 20_001, 300_007]):
        check(comm, EVERY, (count,), seed=seed, root=seed % comm.size, hold=in_shared_memory(comm))
    for dtype, op in [("f2", "avg"), ("f8", "avg"), ("c16", "prod"), ("u1", "max"), ("?", "sum")]:
        check(comm, REDUCING, (9_001,), dtype, op=op, hold=in_shared_memory(comm))
    mapped = heaps_mapped() - before
    comm.barrier()  # A peer's heap is unmapped as soon as that peer exits.
    return mapped


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_collective_uses_the_peers_arrays_where_they_lie(size):
    assert run(every_size, (size, None)) == [size - 1] * size


def test_they_are_ordinary_arrays_between_machines():
    run(every_size, MACHINES)


def mixed(comm):
    def inside(before, step):
        def hold(array):
            base = comm.empty(before + step * array.size + 5, array.dtype)
            base[...] = 77
            bases.append((base, before, before + step * array.size))
            view = base[before:-5:step].reshape(array.shape)
            view[...] = array
            return view

        return hold

    bases = []
    holds = [in_shared_memory(comm), np.array, inside(1024, 1), inside(3, 1), inside(0, 2)]
    for first in holds:
        for others in holds[:1] + holds[2:4]:
            for count in (4096, 70_001):
                check(comm, EVERY, (count,), root=1, hold=others if comm.rank else first)
    for base, start, stop in bases:
        assert (base[:start] == 77).all() and (base[stop:] == 77).all()


def test_ranks_may_mix_them_with_views_and_ordinary_arrays():
    run(mixed, (3, None))


def same_bits(comm):
    values = np.random.default_rng(comm.rank).normal(size=50_000).astype("f4")
    shared = in_shared_memory(comm)(values)
    futures = [comm.all_reduce(x, wait=False) for x in (shared, values, shared, values)]
    assert futures[2].result().tobytes() == futures[3].result().tobytes()
    whole = comm.empty((comm.size, 5000), "i4")
    data = make(0, whole.shape, "i4")
    whole[comm.rank] = data[comm.rank]
    assert_array_equal(comm.all_gather(whole[comm.rank], out=whole), data)
    pair = comm.split(comm.rank // 2)
    assert_array_equal(pair.all_reduce(whole), data * pair.size)
    comm.close()
    assert_array_equal(whole, data * pair.size)


def test_they_give_the_same_bits_serve_any_group_and_outlive_the_job():
    run(same_bits, (3, None))


def refusals(comm):
    assert comm.empty(5000).dtype == np.float64
    assert comm.empty((), "i1").shape == ()
    assert comm.empty([2, 5000], [("a", "f4"), ("b", "u1")]).flags.writeable
    for arguments in [(-1,), (2.5,), ("3",), (None,), (3, object), (3, "no such type")]:
        assert isinstance(caught(comm.empty, *arguments), allsum.InputError)
    with pytest.raises(MemoryError, match="no room"):
        comm.empty(1 << 50, "u1")


def test_bad_shapes_and_types_are_refused():
    run(refusals, (1, None))


def frees(comm):
    for _ in range(8):
        x = comm.empty(16 << 20, "u1")
        x[...] = 1
        assert comm.all_reduce(x)[-1] == 2
    child = os.fork()
    if child == 0:
        status = int(x[-1] != 2)
        del x
        os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and (x == 2).all()
    parent_freed, freed = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(freed)
        os.read(parent_freed, 1)
        os._exit(int((x != 2).any()))
    del x
    gc.collect()
    os.close(freed)
    assert os.waitpid(child, 0)[1] == 0
    comm.empty(4096)
    comm.barrier()
    files = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    memory = [path for path in files if os.path.exists(path) and "memfd:" in os.readlink(path)]
    assert len(memory) >= 2  # This rank's heap, and its peer's.
    held = sum(os.stat(path).st_blocks for path in memory) * 512
    comm.barrier()
    return held


@pytest.mark.unsanitized
def test_their_memory_goes_when_neither_the_rank_nor_a_forked_child_has_them():
    assert max(run(frees, (2, None))) < 8 << 20


def stopped_peer(comm):
    """Rank 1 is stopped while it writes into rank 0's array, and goes on after rank 0's call."""
    x = comm.empty(64 << 20, "u1")
    x[...] = 1
    pids = comm.all_gather(os.getpid())
    if comm.rank == 1:
        return type(caught(lambda: [comm.all_reduce(x) for _ in range(1000)]))
    peer, half = psutil.Process(int(pids[1])), len(x) // 2

    def stop_it():
        while x[half] == 1:
            pass
        peer.send_signal(signal.SIGSTOP)
        while peer.status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        comm.abort()

    thread = threading.Thread(target=stop_it)
    thread.start()
    caught(lambda: [comm.all_reduce(x) for _ in range(1000)])
    thread.join()
    x[...] = 9
    peer.send_signal(signal.SIGCONT)
    while is_alive(peer):
        time.sleep(0.01)
    return bool((x == 9).all())


def test_a_stopped_peer_cannot_write_into_an_array_after_its_call_has_failed():
    assert run(stopped_peer, (2, None)) == [True, allsum.PeerError]


def survives(comm):
    x = comm.empty(1 << 20, "i4")
    if comm.rank == 2:
        threading.Timer(0.1, die).start()
    try:
        while True:
            x[...] = comm.rank + 1
            assert (comm.all_reduce(x) == 6).all()
    except allsum.PeerError as error:
        assert error.ranks == [2]
    comm = comm.recover()
    x[...] = comm.rank + 1
    return bool((comm.all_reduce(x) == 3).all())


def test_an_array_serves_on_after_a_death():
    *survivors, victim = run(survives, (3, None))
    assert survivors == [True, True] and isinstance(victim, Died)


def short_of_files(comm):
    x = comm.empty(5000)
    comm.barrier()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if comm.rank == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    comm.barrier()
    x[...] = 1
    try:  # It is staged if rank 1 has missed the heap before its call begins.
        assert (comm.all_reduce(x) == 2).all()
    except allsum.PeerError as error:
        assert "Rank 1 ran out of file descriptors" in str(error)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        comm = comm.recover()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    x[...] = 1
    assert (comm.all_reduce(x) == 2).all()


@pytest.mark.unsanitized
def test_an_array_serves_on_after_a_peer_had_no_file_to_spare():
    run(short_of_files, (2, None))


def differs(comm):
    x = in_shared_memory(comm)(np.arange(8192 + comm.rank))
    assert isinstance(caught(comm.all_reduce, x), allsum.MismatchError)
    assert_array_equal(x, np.arange(8192 + comm.rank))


def test_a_mismatch_touches_nothing():
    run(differs, (2, None))
