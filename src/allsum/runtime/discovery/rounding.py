"""Rounds noise away, so that equal links come out equal and plans can use their symmetry."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from allsum.runtime.discovery.segments import Node

_LEAST_BANDWIDTH = 1000.0
_SAME_BOTH_WAYS = 0.7
_ROUND_NUMBERS = (1, 2, 2.5, 3, 4, 5, 6, 8, 10)
_NEAR = 0.04


def round_off(trees: Sequence[Node]) -> None:
    """Change every figure in place."""
    for root in trees:
        if len(root.children) == 2:  # Their two links are the halves of one.
            a, b = root.children
            a.latency, b.latency = a.latency + b.latency, 0.0
    nodes = [node for root in trees for node in root.walk() if node is not root]
    for node in nodes:
        node.up, node.down = max(node.up, _LEAST_BANDWIDTH), max(node.down, _LEAST_BANDWIDTH)
        if min(node.up, node.down) >= _SAME_BOTH_WAYS * max(node.up, node.down):
            node.up = node.down = max(node.up, node.down)
    speeds = _merge((x for node in nodes for x in (node.up, node.down)), lambda top: top * 0.88)
    delays = _merge((node.latency for node in nodes), lambda top: top * 0.8 - 100e-6)
    for node in nodes:
        node.up, node.down = (_tidy(8 * speeds[each]) / 8 for each in (node.up, node.down))
        node.latency = _tidy(max(delays[node.latency], 1e-6)) if node.latency else 0.0


def _merge(values: Iterable[float], floor: Callable[[float], float]) -> dict[float, float]:
    """Map each value to the median of its band. A band reaches from its top down to `floor`."""
    merged: dict[float, float] = {}
    left = sorted(values, reverse=True)
    while left:
        band = [value for value in left if value >= floor(left[0])]
        middle = statistics.median(band)
        # An outlier at the top must not cut the crowd below it in two.
        band = [
            value for value in left if value >= min(floor(left[0]), (floor(middle) + middle) / 2)
        ]
        merged |= dict.fromkeys(band, statistics.median(band))
        left = left[len(band) :]
    return merged


def _tidy(value: float) -> float:
    """Return a round number if one is near, else two digits."""
    decade = 10.0 ** math.floor(math.log10(value))
    nearest = min(_ROUND_NUMBERS, key=lambda number: abs(number * decade - value)) * decade
    return float(f"{nearest if abs(nearest - value) <= _NEAR * nearest else value:.2g}")
