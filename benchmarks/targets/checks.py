"""What the signature check costs.

allsum has no switch for the check. Between machines, a group whose exchange has no steps takes
turns with an ordinary one. On one machine the check is also what lets the ranks start, so the
figure is a ceiling: the time of a whole barrier.
"""

from unittest import mock

import numpy as np

import allsum
from allsum.lab.job import Cluster
from allsum.network import format_duration
from allsum.runtime.programs import check_schedule

from .races import MIB, emulated
from .ranks import on_ranks
from .tables import Section, heading, line
from .timing import take_turns

# Each network, and the rounds that last a few seconds there.
_ROUNDS = {"line:2@100Gbit/s": 400, "complete:4@1Gbit/s": 300, "ring:8@100Mbit/s": 80}
_LOCAL_ROUNDS, _SAMPLE_S = 100, 0.005


def cost() -> Section:
    """What the signature check costs an all-reduce"""
    yield heading("Where", "All-reduce of 1 MiB", "Cost of the check")
    checked_s, barrier_s = on_ranks(Cluster(2), _time_calls, _LOCAL_ROUNDS)
    yield line("one machine", format_duration(checked_s), f"under {barrier_s / checked_s:.1%}")
    for network, rounds in _ROUNDS.items():
        checked_s, unchecked_s = on_ranks(emulated(network), _time_calls, rounds)
        yield line(f"`{network}`", format_duration(checked_s), f"{checked_s / unchecked_s - 1:.1%}")


def _time_calls(rounds: int) -> list[float]:
    with allsum.init() as comm:
        x = np.zeros(MIB // 4, np.float32)
        with mock.patch.object(check_schedule, "steps_for", return_value=[]):
            unchecked = comm.subgroup(range(comm.size))
        calls = {
            "checked": lambda: comm.all_reduce(x),
            "other": (lambda: unchecked.all_reduce(x)) if comm.network_given else comm.barrier,
        }
        for call in calls.values():
            call()
        seconds = take_turns(
            calls, rounds, _SAMPLE_S, lambda value: float(comm.all_reduce(np.array(value), "max"))
        )
    return list(seconds.values())
