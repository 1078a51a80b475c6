"""The classical algorithms on the real executor."""

import pytest
from runtime.checks import EVERY, check
from runtime.ranks import run

from allsum.planning.classical import BUILDERS


def every_collective(comm):
    for count in (3, 40_001):
        check(comm, EVERY, (count,), root=comm.size - 2)


@pytest.mark.parametrize("place", [(7, "star:7"), (6, "rails:3x2"), (6, "torus:2x3")], ids=str)
@pytest.mark.parametrize("name", BUILDERS)
def test_a_forced_algorithm_gives_numpy_s_results(name, place):
    run(every_collective, place, variables={"ALLSUM_ALGORITHM": name})
