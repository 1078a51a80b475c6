"""Times actions inside a job, by the method of `allsum bench`. Every rank makes the same calls."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

import allsum
from allsum.lab.bench.timing import interleave, time_calls

Action = Callable[[], object]
Slowest = Callable[[float], float]  # Waits for every rank, and returns the greatest value.

_Key = TypeVar("_Key", bound=Hashable)
_Result = TypeVar("_Result")


def slowest_on(comm: allsum.Communicator) -> Slowest:
    return lambda value: float(comm.all_reduce(np.array(value), "max"))


def torch_slowest(value: float) -> float:
    """A `Slowest` on torch's default group."""
    import torch
    import torch.distributed as dist

    greatest = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(greatest, dist.ReduceOp.MAX)
    return greatest.item()


def timed(action: Callable[[], _Result]) -> tuple[_Result, float]:
    """Return the result of one call, and its seconds in this process."""
    results = []
    seconds = time_calls(lambda: results.append(action()))
    return results[0], seconds


def sample(action: Action, slowest: Slowest, count: int = 1) -> float:
    """Return the slowest rank's mean seconds for `count` calls."""
    slowest(0.0)
    return slowest(time_calls(action, count))


def medians(
    actions: Mapping[_Key, Action], rounds: int, sample_s: float, slowest: Slowest
) -> dict[_Key, float]:
    """Return the median of `rounds` interleaved samples of each action. Warm them up first.

    A sample repeats its action for about `sample_s`, or calls it once if that is zero.
    """
    samplers = [partial(sample, action, slowest) for action in actions.values()]
    samples = interleave(samplers, rounds, sample_s)
    return dict(zip(actions, map(statistics.median, samples), strict=True))


def from_common_start(action: Action, slowest: Slowest) -> float:
    """Time one call from one instant on all ranks to the last return. They must share a clock."""
    margin_s = 3 * sample(partial(slowest, 0.0), slowest) + 0.01
    start = slowest(time.monotonic() + margin_s)
    time.sleep(max(start - time.monotonic(), 0))
    action()
    return slowest(time.monotonic()) - start
