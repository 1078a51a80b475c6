"""A replan that cannot finish names the rank that held it up."""

import asyncio

import pytest
from runtime.ranks import caught, run

import allsum
from allsum.runtime.bootstrap import startup


def gets_stuck(comm, late):
    if comm.rank == late:
        startup.connect_ranks = lambda *_: asyncio.sleep(60)
    comm.barrier()
    comm.timeout = 1
    return caught(comm.replan)


@pytest.mark.parametrize("late", [0, 2])
def test_a_time_out_names_the_late_rank(late):
    for error in run(gets_stuck, (3, "star:3"), late):
        assert isinstance(error, allsum.TimeoutError), error
        assert error.ranks == [late]
