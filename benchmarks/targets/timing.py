"""Times actions inside a job. Every rank must make the same calls."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

Action = Callable[[], object]
Slowest = Callable[[float], float]  # Returns the greatest of every rank's value.


def torch_slowest(value: float) -> float:
    """A `Slowest` on torch's default group."""
    import torch
    import torch.distributed as dist

    greatest = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(greatest, dist.ReduceOp.MAX)
    return greatest.item()


def sample(action: Action, repeats: int, slowest: Slowest) -> float:
    """Return the slowest rank's mean seconds, so that occasional stalls count."""
    slowest(0.0)
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return slowest((time.perf_counter() - start) / repeats)


def take_turns(
    actions: Mapping[str, Action], rounds: int, sample_s: float, slowest: Slowest
) -> dict[str, float]:
    """Return the median of `rounds` samples of each action. Warm them up first.

    A sample repeats its action for about `sample_s`, or calls it once if that is zero.
    """
    repeats = dict.fromkeys(actions, 1)
    times: dict[str, list[float]] = {name: [] for name in actions}
    while unfinished := [name for name in actions if len(times[name]) < rounds]:
        for name in unfinished:
            seconds = sample(actions[name], repeats[name], slowest)
            if seconds * repeats[name] >= sample_s / 2:
                times[name].append(seconds)
            repeats[name] = math.ceil(sample_s / seconds) or 1
    return {name: statistics.median(samples) for name, samples in times.items()}
