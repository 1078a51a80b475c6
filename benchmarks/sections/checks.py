"""What the consistency check costs."""

from unittest import mock

import numpy as np

import allsum
from allsum.lab.job import Cluster
from allsum.network import format_duration
from allsum.runtime.programs import check_schedule
from benchmarks.harness.ranks import emulated, on_ranks
from benchmarks.harness.tables import MIB, Output, RunOptions, heading, line
from benchmarks.harness.timing import medians, slowest_on

# Each network, and the rounds that last a few seconds there.
_ROUNDS = {"line:2@100Gbit/s": 400, "complete:4@1Gbit/s": 300, "ring:8@100Mbit/s": 80}


def cost(options: RunOptions) -> Output:
    """The cost of the consistency check

    Every call checks that all ranks made the same call, and no setting turns that off. Between
    machines, a group whose check is patched to send nothing takes turns with an ordinary one; the
    noise is a few percent. On one machine the check is also what lets the ranks start, so the
    figure is an upper limit: the time of a whole barrier.
    """
    yield heading("Where", "All-reduce of 1 MiB", "Cost of the check")
    checked_s, barrier_s = on_ranks(Cluster(2), _time_calls, options.rounds(100))[0]
    yield line("one machine", format_duration(checked_s), f"under {barrier_s / checked_s:.1%}")
    for network, rounds in options.cases(_ROUNDS.items()):
        checked_s, unchecked_s = on_ranks(emulated(network), _time_calls, options.rounds(rounds))[0]
        yield line(f"`{network}`", format_duration(checked_s), f"{checked_s / unchecked_s - 1:.1%}")


def _time_calls(rounds: int) -> list[float]:
    with allsum.init() as comm:
        x = np.zeros(MIB // 4, np.float32)
        with mock.patch.object(check_schedule, "steps_for", return_value=[]) as patched:
            unchecked = comm.subgroup(range(comm.size))
        assert patched.called or not comm.network_given, "the check was not turned off"
        calls = {
            "checked": lambda: comm.all_reduce(x),
            "other": (lambda: unchecked.all_reduce(x)) if comm.network_given else comm.barrier,
        }
        for call in calls.values():
            call()
        return list(medians(calls, rounds, 0.005, slowest_on(comm)).values())
