"""Recognises a torus, a mesh or a hypercube from its links alone.

These are products of rings and lines. Two links at a vertex lie along different dimensions exactly
when they are two sides of a square, so a ring of four counts as two dimensions of two.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from allsum.network.graph import Ints

_Neighbours = Sequence[set[int]]


def find_torus(count: int, arcs: Iterable[tuple[int, int]]) -> Ints | None:
    """Arrange the vertices below `count` in an array with an axis for each dimension, if they can.

    Along a one-way ring the axis follows the arcs.
    """
    directed = set(arcs)
    neighbours: list[set[int]] = [set() for _ in range(count)]
    for tail, head in directed:
        neighbours[tail].add(head)
        neighbours[head].add(tail)
    # A line must be walked from its end, so start at a corner.
    origin = min(range(count), key=lambda vertex: len(neighbours[vertex]))
    if not 0 < len(neighbours[origin]) <= 2 * count.bit_length():
        return None
    grid: Ints | None = np.array(origin)
    for start in sorted(neighbours[origin], key=lambda v: ((origin, v) not in directed, v)):
        if grid is not None and start not in grid:
            grid = _extend(grid, _axis(neighbours, origin, start), neighbours)
    if grid is None or sorted(grid.flat) != list(range(count)):
        return None
    lines = (np.moveaxis(grid, axis, -1).reshape(-1, side) for axis, side in enumerate(grid.shape))
    steps = (step for each in lines for line in each.tolist() for step in itertools.pairwise(line))
    return grid if all(head in neighbours[tail] for tail, head in steps) else None


def tour(grid: Ints, axes: int) -> Ints:
    """Merge the first `axes` axes into one, along which neighbours stay neighbours.

    The new axis closes into a ring, unless the grid is a mesh that has no such ring.
    """
    for _ in range(axes - 1):
        if len(grid) % 2:
            grid = grid.swapaxes(0, 1)
        # Snake through all columns but the first, and come back along that one.
        rows = [row[1:] if index % 2 == 0 else row[:0:-1] for index, row in enumerate(grid)]
        grid = np.concatenate([grid[:1, 0], *rows, grid[:0:-1, 0]])
    return grid


def flatten_to_two(grid: Ints) -> Ints:
    """Merge the axes into two, as equal as can be, with the shorter first."""
    if grid.ndim == 1:
        return grid[None, :]
    axes = range(grid.ndim)
    splits = (some for count in range(1, grid.ndim) for some in itertools.combinations(axes, count))

    def imbalance(some: tuple[int, ...]) -> tuple[int, int]:
        side = math.prod(grid.shape[axis] for axis in some)
        return max(side, grid.size // side), side

    first = min(splits, key=imbalance)
    merged = tour(np.moveaxis(grid, first, range(len(first))), len(first))
    return tour(np.moveaxis(merged, 0, -1), grid.ndim - len(first)).T


def _across(neighbours: _Neighbours, corner: int, one: int, other: int) -> set[int]:
    """Return the vertices that complete a square with two neighbours of `corner`."""
    return neighbours[one] & neighbours[other] - {corner}


def _axis(neighbours: _Neighbours, origin: int, start: int) -> list[int]:
    line, seen = [origin, start], {origin, start}
    while True:
        back, here = line[-2:]
        ahead = [v for v in neighbours[here] - seen if not _across(neighbours, here, back, v)]
        if len(ahead) != 1:
            return line
        line += ahead
        seen.update(ahead)


def _extend(grid: Ints, axis: list[int], neighbours: _Neighbours) -> Ints | None:
    """Repeat the grid along a new axis, by completing squares."""
    if grid.size * len(axis) > len(neighbours):
        return None
    # For each place but the first, an earlier place next to it.
    strides = [math.prod(grid.shape[index + 1 :]) for index in range(grid.ndim)]
    before = [p - next(s for s in strides if p % s == 0) for p in range(1, grid.size)]
    layers = [grid.ravel().tolist()]
    for start in axis[1:]:
        last, layer = layers[-1], [start]
        for place, earlier in enumerate(before, 1):
            found = _across(neighbours, last[earlier], last[place], layer[earlier])
            if len(found) != 1:
                return None
            layer += found
        layers.append(layer)
    return np.array(layers).T.reshape(*grid.shape, len(axis))
