"""Finds racks: sets of units that are quick among themselves and slow to the others."""

import statistics
from collections.abc import Mapping

import numpy as np

# A pair's affinity is its rate under load, as a share of what its slower end can do.
FULL = 0.8


def find_racks(count: int, affinity: Mapping[tuple[int, int], float]) -> list[list[int]]:
    """Partition `count` units to agree with the pairs that were seen. One set means no contrast."""
    weights = np.zeros((count, count))
    for (a, b), share in affinity.items():
        # A flow may be quick across racks by luck, so a slow one tells more.
        weights[a, b] = weights[b, a] = 1.0 if share >= FULL else -1.5
    labels = _cluster(weights)
    inside = [share for (a, b), share in affinity.items() if labels[a] == labels[b]]
    across = [share for (a, b), share in affinity.items() if labels[a] != labels[b]]
    if not inside or not across or statistics.median(across) >= FULL:
        return [list(range(count))]
    return [np.flatnonzero(labels == label).tolist() for label in dict.fromkeys(labels.tolist())]


def _cluster(weights: np.ndarray) -> np.ndarray:
    """Merge sets for as long as the weight inside the sets grows."""
    count = len(weights)
    # Units that treat the others alike go together first; a lucky pair does not.
    likeness = weights @ weights + 2 * weights
    labels = np.arange(count)
    while True:
        members = (labels[:, None] == np.arange(count)).astype(float)
        gains = members.T @ weights @ members
        np.fill_diagonal(gains, 0)
        if gains.max() <= 0:
            return labels
        sizes = np.maximum(members.sum(axis=0), 1)
        order = members.T @ likeness @ members / np.outer(sizes, sizes)
        a, b = divmod(int(np.where(gains > 0, order, -np.inf).argmax()), count)
        labels[labels == b] = a
