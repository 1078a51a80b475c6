"""What ranks must agree on in a call, how a group fails, and what calls and groups hold."""

import gc
import itertools
import os
import resource
import signal
import threading
import weakref

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from runtime.ranks import caught, run

import allsum
from allsum.errors import ResourceError
from allsum.runtime.calls import Call
from allsum.runtime.communicator import group_of

PLACES = [(3, None), (3, "line:3"), (4, "star:2"), (5, "ring:5")]


def everyone(comm):
    return comm.subgroup(range(comm.size))


def shapes(comm):
    reductions = [
        lambda group, x: group.all_reduce(x),
        lambda group, x: group.reduce(x, 1),
        lambda group, x: group.reduce_scatter(np.stack([x] * comm.size)),
    ]
    for reduction, rows in itertools.product(reductions, (2, 2000)):
        alike = [(rows, 3), (rows * 3,), (1, rows, 1, 3), (rows * 3, 1), (rows, 3)]
        reduction(comm, np.ones(alike[comm.rank]))
    # The other ranks are flat, so two different shapes may never meet directly.
    for number, (first, second) in enumerate([(0, 1), (0, comm.size - 1), (1, comm.size - 1)]):
        rows = (2, 2000, 2)[number]
        shape = {first: (rows, 3), second: (3, rows)}.get(comm.rank, rows * 3)
        error = caught(reductions[number], everyone(comm), np.ones(shape))
        assert isinstance(error, allsum.MismatchError), error
        comm.barrier()


@pytest.mark.parametrize("place", PLACES)
def test_reductions_compare_shapes(place):
    run(shapes, place)


def rows_differ(comm):
    shape = (3, 2) if comm.rank else (2, 3)
    parts, out = ([np.ones(shape) for _ in range(comm.size)] for _ in range(2))
    flat = [part.ravel() for part in parts]
    comm.all_to_all(
        parts if comm.rank else flat, out=out if comm.rank else [p.copy() for p in flat]
    )
    error = caught(comm.all_to_all, parts, out=out)
    assert isinstance(error, allsum.MismatchError)
    assert "(n, 2)" in str(error)


@pytest.mark.parametrize("place", PLACES[:2])
def test_uneven_parts_must_have_the_same_rows(place):
    run(rows_differ, place)


def named(comm):
    names = ["loss", "count", "loss"] if comm.rank else np.array(["count", "loss", "loss"])
    groups = {}
    for name in names:
        groups.setdefault(name, []).append(comm.subgroup([0, 1], name))
    ordered = [*groups["loss"], *groups["count"]]
    futures = [g.all_reduce(np.array([10**i]), wait=False) for i, g in enumerate(ordered)]
    return [int(future.result()[0]) for future in futures]


def test_named_subgroups_match_by_name_in_any_order():
    assert run(named, (2, None)) == [[2, 20, 200]] * 2


def labels(comm):
    first, second = group_of(everyone(comm)), group_of(everyone(comm))
    comm.barrier()
    label = f"step {min(comm.rank, 1)}"
    caught(first.native.run, Call("barrier", label=label))
    fault = first.native.fault()
    if comm.rank == 2:
        second.native.abort(fault)
    assert isinstance(caught(second.native.run, Call("barrier")), allsum.MismatchError)
    passed_on = second.native.fault()
    comm.barrier()
    assert passed_on.cause == "mismatch"
    assert set(passed_on.sides) == {"barrier"}
    return dict(zip(passed_on.ranks, passed_on.labels, strict=True))


@pytest.mark.parametrize("place", PLACES[:2])
def test_a_mismatch_reports_labels_and_an_abort_passes_it_on(place):
    assert run(labels, place) == [{0: "step 0", 1: "step 1", 2: "step 1"}] * 3


def similar_labels(comm):
    label = ["step 142607", "step 146354"][comm.rank]  # Their hashes have the same low 32 bits.
    return type(caught(group_of(comm).native.run, Call("barrier", label=label)))


@pytest.mark.parametrize("network", [None, "line:2"])
def test_labels_are_compared_by_more_than_32_bits(network):
    assert run(similar_labels, (2, network)) == [allsum.MismatchError] * 2


def many_pending(comm):
    """Receives are posted in the opposite order to their messages, the worst case for a scan."""
    count = 20_000
    values = np.arange(count)[:, None] * (1 - comm.rank)
    if comm.rank == 0:
        futures = [comm.send(values[tag], 1, tag, wait=False) for tag in range(count)]
    else:
        tags = reversed(range(count))
        futures = [comm.recv(values[tag], tag % 2 and None, tag, wait=False) for tag in tags]
    for future in futures:
        future.result()
    assert_array_equal(values[:, 0], np.arange(count))


def test_many_pending_messages_find_their_receives():
    run(many_pending, (2, None))


def abort_with_a_backlog(comm):
    """With a scan of the queued frames for each send, the abort outlasts the test's deadline."""
    pids, group = comm.all_gather(os.getpid()), everyone(comm)
    group.barrier()
    if comm.rank == 0:
        os.kill(pids[1], signal.SIGSTOP)
        x = np.ones(1)
        futures = [group.send(x, 1, wait=False) for _ in range(150_000)]
        group.abort()
        os.kill(pids[1], signal.SIGCONT)
        assert all(future.done() for future in futures)
        assert caught(futures[-1].result).ranks == [0]
    return int(comm.all_reduce(np.array([comm.rank + 1]))[0])


def test_a_group_with_many_sends_queued_for_a_stalled_rank_can_abort():
    assert run(abort_with_a_backlog, (2, None)) == [3, 3]


def dropped(comm):
    never = np.empty(1)
    comm.recv(never, None, tag=9, wait=False)
    arrays = [np.ones(1) for _ in range(100)]
    references = [weakref.ref(x) for x in (never, *arrays)]
    while arrays:
        comm.all_reduce(arrays.pop(), wait=False)
    del never
    comm.barrier()
    alive = [reference() is not None for reference in references]
    comm.send(np.ones(1), comm.rank, tag=9)
    comm.barrier()
    return alive


def test_a_dropped_future_keeps_its_array_only_while_the_call_runs():
    assert run(dropped, (2, None)) == [[True] + [False] * 100] * 2


def out_of_descriptors(comm, victim):
    comm.barrier()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if comm.rank == victim:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    comm.barrier()
    error = caught(lambda: everyone(comm).barrier())
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    comm.barrier()
    assert "file descriptors" in str(error)
    return type(error), error.ranks


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.unsanitized
def test_a_rank_with_no_descriptor_for_a_group_is_named(victim):
    expected = [(ResourceError if r == victim else allsum.PeerError, [victim]) for r in range(3)]
    assert run(out_of_descriptors, (3, None), victim) == expected


def out_of_memory(comm):
    """The input overlaps the output, so the call needs a copy of it."""
    x = np.ones((2, 1 << 23))
    if comm.rank == 1:
        room = psutil.Process().memory_info().vms + (16 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
    error = caught(comm.all_to_all, x, out=x[::-1])
    assert "memory" in str(error)
    return type(error), error.ranks


@pytest.mark.unsanitized
def test_a_rank_with_no_memory_for_a_call_is_named():
    assert run(out_of_memory, (2, None)) == [(allsum.PeerError, [1]), (ResourceError, [1])]


def no_room_for_the_result(comm):
    huge = np.broadcast_to(np.zeros(1), 1 << 56)
    error = caught(comm.all_to_all, [np.zeros(1), np.zeros(1) if comm.rank else huge])
    return type(error), error.ranks


@pytest.mark.unsanitized
def test_a_rank_that_cannot_allocate_its_result_is_named():
    assert run(no_room_for_the_result, (2, None)) == [(allsum.PeerError, [1]), (ResourceError, [1])]


def closing(comm):
    def held():
        comm.barrier()
        with open("/proc/self/maps") as maps:
            segments = sum("memfd:" in line for line in maps)
        found = segments, len(os.listdir("/proc/self/fd")), threading.active_count()
        comm.barrier()
        return found

    gc.disable()
    before, kept = held(), []
    for _ in range(3):
        kept.append(everyone(comm))
        kept[-1].all_reduce(np.ones(100_000))
        kept[-1].close()
    assert held() == before
    assert not group_of(comm).has_subgroups


@pytest.mark.parametrize("place", PLACES[:2])
def test_a_closed_subgroup_holds_nothing(place):
    run(closing, place)
