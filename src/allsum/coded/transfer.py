"""Runs one call on a channel, until the ranks have agreed on its outcome over their group."""

import enum
import time

import numpy as np

from allsum import errors
from allsum._core import coded as native
from allsum.coded.values import Rows
from allsum.runtime.agreement import start_max
from allsum.runtime.group import Group

_SCRATCH_BYTES = 16 << 20
_MIN_STRIPE_BYTES = 256
_STALL_TIMEOUT_S = (1.0, 5.0)  # A quarter of the time-out, within these limits.
_WORK_S = 0.05  # Between checks for faults and Ctrl-C.
_POLL_S = (0.001, 0.02)  # Between checks of whether the ranks have agreed on the outcome.
_MIN_AGREEMENT_S = 1.0


class _Outcome(enum.IntEnum):
    DECODED = 0
    STALLED = 1
    LATE = 2


def transfer(
    group: Group,
    channel: native.Channel,
    program: native.CoderProgram,
    given: list[Rows],
    wanted: Rows,
    deadline: float,
) -> bool:
    """Fill the rows of `wanted` that this rank is not given. Return whether every rank could."""
    stripe_bytes = max(_SCRATCH_BYTES // max(program.scratch, 1), _MIN_STRIPE_BYTES)
    timeout_s = group.native.timeout
    try:
        channel.begin(program, given, wanted, stripe_bytes)
        outcome = _run(group, channel, deadline)
    finally:
        channel.end()
    if outcome == _Outcome.LATE:
        raise errors.TimeoutError(
            f"Timed out after {timeout_s:g} s: all ranks entered the coded ring's call, but it "
            "did not finish in time. Raise `timeout`."
        )
    return outcome == _Outcome.DECODED


def _run(group: Group, channel: native.Channel, deadline: float) -> _Outcome:
    stall_timeout_s = min(max(group.native.timeout / 4, _STALL_TIMEOUT_S[0]), _STALL_TIMEOUT_S[1])
    outcome = np.array([_Outcome.DECODED], np.uint8)
    while (state := channel.work(_WORK_S, stall_timeout_s)) == native.State.WORKING:
        if fault := group.native.fault():
            raise group.native.error(fault)
        if time.monotonic() > deadline:
            outcome[0] = _Outcome.LATE
            channel.give_up()
    if state == native.State.GAVE_UP:
        outcome[0] = max(outcome[0], _Outcome.STALLED)

    # A rank that has stopped never joins this call, whose error then names it. Until it ends, a
    # neighbour may still need a repair or a report.
    left_s = max(round(deadline - time.monotonic(), 1), _MIN_AGREEMENT_S)
    agreement, poll_s = start_max(group, "a coded ring's outcome", outcome, left_s), _POLL_S[0]
    while not agreement.wait(0 if state == native.State.DECODED else poll_s):
        state = channel.work(poll_s if state == native.State.DECODED else 0, stall_timeout_s)
        poll_s = min(poll_s * 1.1, _POLL_S[1])
    return _Outcome(outcome[0])
