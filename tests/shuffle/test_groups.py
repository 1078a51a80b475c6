"""The group average, on real ranks."""

import time

import numpy as np
import pytest
from runtime import ranks
from runtime.ranks import caught, run

import allsum
from allsum.shuffle import Groups


def values(size, count):
    return np.random.default_rng(count).normal(size=(size, count))


def averages(comm, group_size, schedule):
    with Groups(comm, group_size, schedule=schedule, seed=3) as groups:
        for count in (5, 30_000):
            everyone = values(comm.size, count)
            x = everyone[comm.rank].copy()
            for _ in range(len(groups.partitions) + 1):
                for group in map(list, groups.partitions[groups.steps % len(groups.partitions)]):
                    everyone[group] = everyone[group].mean(axis=0)
                assert groups.average(x) is x
                np.testing.assert_allclose(x, everyone[comm.rank], atol=1e-12)
            groups.synchronize(x)
            np.testing.assert_allclose(x, values(comm.size, count).mean(axis=0), atol=1e-12)
        for bad in ([1.0], np.arange(3), np.broadcast_to(1.0, 3)):
            assert isinstance(caught(groups.average, bad), allsum.InputError)
    assert isinstance(caught(groups.average, x), allsum.InputError)
    comm.barrier()
    return groups.partitions, x.tobytes()


@pytest.mark.parametrize(
    ("place", "group_size", "schedule"),
    [
        ((1, None), 4, "grid"),
        ((5, None), 2, "random"),
        ((7, "ring:7"), 3, "grid"),
        ((6, "star:3"), 2, "grid"),
    ],
)
def test_each_step_averages_its_groups(place, group_size, schedule):
    assert len(set(run(averages, place, group_size, schedule))) == 1


def among_some(comm):
    if part := comm.split(None if comm.rank == 2 else 0, -comm.rank):
        return averages(part, 2, "grid")


def test_a_subgroup_serves_as_well():
    assert len(set(run(among_some, (5, "line:5"))) - {None}) == 1


def differ(comm, how, schedule):
    def work():
        groups = Groups(comm, 3 if how == "size" and comm.rank == 4 else 2, schedule=schedule)
        x = np.ones(3 if how == "count" and comm.rank == 4 else 2)
        short = {"one short": [4], "group short": groups.partitions[3 % len(groups.partitions)][0]}
        steps = 3 if comm.rank in short.get(how, ()) else 20
        for _ in range(steps + (how == "one long" and comm.rank == 4)):
            groups.average(x)
        groups.synchronize(x)

    return caught(work)


@pytest.mark.parametrize(
    ("how", "network", "schedule", "shown"),
    [
        ("size", None, "grid", "groups of 3"),
        ("count", "star:5", "grid", "3 float64"),
        ("one short", None, "random", "after 3 steps"),
        ("group short", "star:5", "grid", "after 3 steps"),
        ("one long", None, "grid", "after 20 steps"),
    ],
)
def test_every_rank_hears_of_a_difference(how, network, schedule, shown):
    for error in run(differ, (5, network), how, schedule):
        assert type(error) is allsum.MismatchError
        assert shown in str(error)


def lose_one(comm, how):
    groups, x = Groups(comm, 2), np.ones(4)
    groups.average(x)
    comm.barrier()
    if comm.rank == 3:
        return {"dies": ranks.die, "leaves": comm.close, "stalls": lambda: time.sleep(4)}[how]()
    if how == "stalls":
        comm.timeout = 1
    error = caught(lambda: [groups.average(x) for _ in range(10)])
    assert isinstance(caught(groups.synchronize, x), allsum.Error)
    return error


@pytest.mark.parametrize("network", [None, "star:4"])
@pytest.mark.parametrize("how", ["dies", "leaves"])
def test_every_rank_names_the_one_that_went(how, network):
    for error in run(lose_one, (4, network), how)[:3]:
        assert isinstance(error, allsum.PeerError)
        assert error.ranks == [3]
        assert isinstance(error, allsum.MismatchError) == (how == "leaves")


def test_every_rank_names_the_one_that_stalls():
    for error in run(lose_one, (4, None), "stalls")[:3]:
        assert isinstance(error, allsum.TimeoutError)
        assert error.ranks == [3]
