"""Grows many cheap, shallow spanning trees at once.

This is Prim's algorithm made exact for directed graphs. The next vertex to join is the one with
the least regret: the cost of its edge, less the entry fees that some edge had to pay anyway. With
no bias there is always a vertex without regret, and the result is a minimum arborescence.
"""

from dataclasses import dataclass

import numpy as np

from allsum.network.graph import Floats, Ints


@dataclass(frozen=True, eq=False)
class Forest:
    """A batch of trees, one in each row. A root is its own parent."""

    parents: Ints
    depths: Ints
    order: Ints  # The vertices in the order that they joined, so parents come before children.

    def heights(self) -> tuple[Ints, Ints]:
        """Return each vertex's distance to its deepest leaf, and each tree's diameter."""
        rows = np.arange(len(self.parents))
        heights = np.zeros_like(self.parents)
        diameters = np.zeros_like(rows)
        for vertices in self.order.T[:0:-1]:
            parents = self.parents[rows, vertices]
            known, offered = heights[rows, parents], heights[rows, vertices] + 1
            np.maximum(diameters, known + offered, out=diameters)
            heights[rows, parents] = np.maximum(known, offered)
        return heights, diameters


@dataclass(frozen=True, eq=False)
class Bias:
    """For each tree of a batch, what an edge costs on top of its price."""

    per_level: Floats  # For each level between the edge and the root.
    noise: Floats  # At most this much, at random.


def grow(
    cost: Floats,
    fees: Floats,
    roots: Ints,
    bias: Bias,
    deepest: Ints | None,
    random: "np.random.Generator",
) -> Forest:
    """Grow a tree away from each of `roots`. `fees` is `entry_fees(cost)`.

    `deepest` limits the depth of each vertex in each tree. Every vertex but the root must have an
    edge from one with a lower limit, so that growth cannot get stuck.
    """
    shape = (len(roots), len(cost))
    rows = np.arange(len(roots))
    parents, depths, order = (np.zeros(shape, dtype=np.intp) for _ in range(3))
    best = np.full(shape, np.inf)
    unpaid = np.full(shape, np.inf)
    waiting = np.ones(shape, dtype=bool)
    parents[rows, roots] = order[:, 0] = newest = roots
    level = np.zeros(len(roots), dtype=np.intp)
    for step in range(1, len(cost)):
        waiting[rows, newest] = False
        best[rows, newest] = np.inf
        offer = random.random(shape)
        offer *= bias.noise[:, None]
        offer += (bias.per_level * level)[:, None]
        offer += cost[newest]
        better = waiting & (offer < best)
        if deepest is not None:
            better &= level[:, None] < deepest
        np.copyto(best, offer, where=better)
        np.copyto(parents, newest[:, None], where=better)
        np.minimum(unpaid, fees[newest, :-1], out=unpaid)
        order[:, step] = newest = (best - unpaid).argmin(axis=1)
        depths[rows, newest] = level = depths[rows, parents[rows, newest]] + 1
    return Forest(parents, depths, order)


def centre(parents: list[int]) -> int:
    """Return the root that makes the tree shallowest; of two, the one nearer the old root."""

    def ancestry(vertex: int) -> list[int]:
        line = [vertex]
        while parents[line[-1]] != line[-1]:
            line.append(parents[line[-1]])
        return line

    # The deepest vertex ends a longest path, whose middle is among that vertex's ancestors.
    lines = [ancestry(vertex) for vertex in range(len(parents))]
    longest = max(lines, key=len)
    diameter = max(len(set(longest).symmetric_difference(line)) for line in lines)
    return longest[(diameter + 1) // 2]
