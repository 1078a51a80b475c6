"""The classical algorithms on the real executor."""

import logging
from logging.handlers import BufferingHandler

import pytest
from runtime.checks import check
from runtime.ranks import run

from allsum.planning.classical import BUILDERS

CALLS = ["all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "scatter"]
# A prime number of ranks; a prime number of machines, each with two ranks and two rails.
CASES = [(name, place) for name in BUILDERS for place in [(7, "star:7"), (6, "rails:3x2")]]


def checked_calls(comm):
    """Return what this rank logged."""
    log, handler = logging.getLogger("allsum"), BufferingHandler(1000)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    for count in (3, 40_001):
        check(comm, CALLS, (count,), root=comm.size - 2)
    return [record.getMessage() for record in handler.buffer]


@pytest.mark.parametrize(("name", "place"), [*CASES, ("2d-hra", (6, "torus:2x3"))], ids=str)
def test_a_forced_algorithm_runs_and_agrees_with_numpy(name, place):
    lines = run(checked_calls, place, variables={"ALLSUM_ALGORITHM": name})[0]
    sums = [line for line in lines if "all-reduce" in line]
    assert sums
    assert all(f": {name}," in line for line in sums)
