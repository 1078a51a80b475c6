"""How every benchmark times things: calls back to back, in samples that take turns."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import repeat


def time_calls(call: Callable[[], object], count: int = 1) -> float:
    """Return the mean seconds of `count` calls, so that occasional stalls count."""
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def interleave(
    samplers: Sequence[Callable[[int], float]],
    rounds: int,
    sample_seconds: float,
    budget_seconds: float = math.inf,
) -> list[list[float]]:
    """Return `rounds` samples of each sampler, or fewer once its samples fill `budget_seconds`.

    A sampler makes the given number of calls and returns their mean time. The number is chosen to
    last `sample_seconds`, and a sample of under half of that is discarded.
    """
    counts, spent = [1] * len(samplers), [0.0] * len(samplers)
    samples: list[list[float]] = [[] for _ in samplers]
    while unfinished := [
        i for i, own in enumerate(samples) if len(own) < rounds and spent[i] < budget_seconds
    ]:
        for i in unfinished:
            seconds = samplers[i](counts[i])
            if seconds * counts[i] >= sample_seconds / 2:
                samples[i].append(seconds)
                spent[i] += seconds * counts[i]
            counts[i] = max(1, math.ceil(sample_seconds / max(seconds, 1e-7)))
    return samples
