"""Rounds noise away, so that equal links come out equal and plans can use their symmetry."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from allsum.runtime.discovery.segments import SwitchTree

_LEAST_BANDWIDTH = 1000.0
_SAME_BOTH_WAYS = 0.7
_ROUND_NUMBERS = (1, 2, 2.5, 3, 4, 5, 6, 8, 10)
# Rates are merged if they are within a few times the noise of each other, within these limits.
_NOISES, _BAND = 4.0, (0.04, 0.12)


def round_off(trees: Sequence[SwitchTree]) -> None:
    """Change every figure in place."""
    for root in trees:
        if len(root.children) == 2:  # Their two links are the halves of one.
            a, b = root.children
            a.latency, b.latency = a.latency + b.latency, 0.0
    nodes = [node for root in trees for node in root.walk() if node is not root]
    noise = 0.0  # The most that the two directions of one link differ.
    for node in nodes:
        node.up, node.down = max(node.up, _LEAST_BANDWIDTH), max(node.down, _LEAST_BANDWIDTH)
        low, high = sorted((node.up, node.down))
        if low >= _SAME_BOTH_WAYS * high:
            node.up = node.down = high
            noise = max(noise, 1 - low / high)
    band = min(max(_NOISES * noise, _BAND[0]), _BAND[1])
    rates = (rate for node in nodes for rate in (node.up, node.down))
    speeds = _merge(rates, lambda top: top * (1 - band))
    delays = _merge((node.latency for node in nodes), lambda top: top * 0.8 - 100e-6)
    for node in nodes:
        node.up, node.down = (_tidy(8 * speeds[x], band / 3) / 8 for x in (node.up, node.down))
        node.latency = _tidy(max(delays[node.latency], 1e-6), 0.05) if node.latency else 0.0


def _merge(values: Iterable[float], floor: Callable[[float], float]) -> dict[float, float]:
    """Map each value to the median of its band. A band reaches from its top down to `floor`."""
    merged: dict[float, float] = {}
    left = sorted(values, reverse=True)
    while left:
        band = [value for value in left if value >= floor(left[0])]
        middle = statistics.median(band)
        # An outlier at the top must not split the values below it in two.
        band = [
            value for value in left if value >= min(floor(left[0]), (floor(middle) + middle) / 2)
        ]
        merged |= dict.fromkeys(band, statistics.median(band))
        left = left[len(band) :]
    return merged


def _tidy(value: float, slack: float) -> float:
    """Return a round number, or two digits, if that is within a share `slack`; else three."""
    decade = 10.0 ** math.floor(math.log10(value))
    nearest = min(_ROUND_NUMBERS, key=lambda number: abs(number * decade - value)) * decade
    for short in (float(f"{nearest:.2g}"), float(f"{value:.2g}")):
        if abs(short - value) <= slack * short:
            return short
    return float(f"{value:.3g}")
