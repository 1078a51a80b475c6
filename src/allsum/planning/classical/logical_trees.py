"""The classical algorithms as trees over ranks, before any edge has a route.

Nearly all are products of rings. The ranks form a grid, and a slice is reduced around the rings of
one axis after another and broadcast in the reverse order. Halving-doubling has axes of two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allsum.network.graph import Ints
from allsum.plans.forest import Edges

# The rows of a table of runs. Trees FIRST to STOP - 1 join CHILD to PARENT at STEP.
CHILD, PARENT, STEP, FIRST, STOP = range(5)
_Range = tuple[Ints | int, Ints | int]
_Stage = tuple[Edges, int]  # A table, and the number of steps that it takes.
# Steps take a run for each rank and place on its ring. Past this many, slices travel alone.
_MAX_NUMBERED = 2**23
_NO_RUNS = np.empty((5, 0), dtype=np.int32)


@dataclass(frozen=True, eq=False)
class LogicalTrees:
    """Trees with equal shares of the buffer: their roots, and a table of runs for each phase."""

    roots: Ints
    reduce: Edges
    broadcast: Edges
    steps: int = 0  # How many a phase has, numbered or not.

    def rooted_at(self, root: int) -> "LogicalTrees":
        """Keep only the trees of one root."""
        kept = np.flatnonzero(self.roots == root)

        def select(table: Edges) -> Edges:
            first, stop = np.searchsorted(kept, table[FIRST:])
            return _table(table[CHILD], table[PARENT], -1, first, stop)[:, first < stop]

        return LogicalTrees(self.roots[kept], select(self.reduce), select(self.broadcast))


def rings(grid: Ints) -> LogicalTrees:
    """Return a tree for each member of the grid, around the rings of its first axis first."""
    inward, outward = [], []
    for axis, side in enumerate(grid.shape):
        later = math.prod(grid.shape[axis + 1 :])
        lines = grid.reshape(-1, side, later)
        inward.append((_ring_runs(lines, later, inward=True), side - 1))
        outward.append((_ring_runs(lines, later, inward=False), side - 1))
    return _staged(grid.ravel(), inward, outward)


def folded(core: LogicalTrees, extras: Ints, partners: Ints, extras_root: bool) -> LogicalTrees:
    """Add extra members, each of which sends its input to a partner and gets the result back.

    With `extras_root`, each also roots a copy of its partner's tree, which lies next to that tree.
    """
    if not len(extras):
        return core
    if not extras_root:
        fold = _table(extras, partners, 0, 0, len(core.roots)), 1
        return _staged(
            core.roots, [fold, (core.reduce, core.steps)], [fold, (core.broadcast, core.steps)]
        )
    order = np.argsort(core.roots)
    twins = order[np.searchsorted(core.roots[order], partners)]
    moved = np.arange(len(core.roots) + 1)
    moved += np.searchsorted(np.sort(twins), moved)
    own = moved[twins] + 1
    roots = np.repeat(core.roots, np.diff(moved))
    roots[own] = extras
    inward, outward = (
        (_table(*table[:FIRST], *moved[table[FIRST:]]), core.steps)
        for table in (core.reduce, core.broadcast)
    )
    fold = _except(extras, partners, 0, (0, own), (own + 1, len(roots))), 1
    back = _table(partners, extras, 0, own, own + 1), 1
    return _staged(roots, [fold, inward, back], [fold, outward, back])


def double_binary_tree(members: Ints, root: int | None) -> LogicalTrees:
    """Return two binary trees, such that no member has children in both.

    A given root stands above both, and they hold the other members.
    """
    rest = members if root is None else np.roll(members, -int(np.argmax(members == root)))[1:]
    if not len(rest):
        return rings(members)
    # Numbered in order from 1, the odd members are leaves. The second tree is shifted by one.
    top = (1 << len(rest).bit_length() - 1) - 1
    children = np.delete(np.arange(len(rest)), top)
    parents = np.array([_above(c + 1, len(rest)) - 1 for c in children.tolist()], dtype=np.intp)
    tables, roots = [], []
    for index, placed in enumerate([rest, np.roll(rest, -1)]):
        tables.append(_table(placed[children], placed[parents], -1, index, index + 1))
        if root is not None:
            tables.append(_table(placed[top], root, -1, index, index + 1))
        roots.append(placed[top] if root is None else root)
    table = np.concatenate(tables, axis=1)
    return LogicalTrees(np.array(roots), table, table)


def within_servers(servers: Ints, between: LogicalTrees) -> LogicalTrees:
    """Go around each row of `servers`, and run `between`, trees over the rows, in each column."""
    count = len(between.roots)
    columns = servers.T.astype(np.int32)
    shifts = np.arange(len(columns))[:, None] * count

    def spread(table: Edges) -> Edges:
        child, parent = columns[:, table[CHILD]], columns[:, table[PARENT]]
        return _table(child, parent, table[STEP], table[FIRST] + shifts, table[STOP] + shifts)

    inward, outward = (
        [
            (_ring_runs(servers.T[None], count, way), len(columns) - 1),
            (spread(table), between.steps),
        ]
        for way, table in ((True, between.reduce), (False, between.broadcast))
    )
    return _staged(servers.T[:, between.roots].ravel(), inward, outward)


def _ring_runs(lines: Ints, trees: int, inward: bool) -> Edges:
    """Go around every ring `lines[i, :, j]`, each place of which ends `trees` consecutive trees."""
    groups, side, _ = lines.shape
    if side == 1:
        return _NO_RUNS
    lines = lines.astype(np.int32)
    parents = np.roll(lines, -1 if inward else 1, axis=1)
    ends = np.arange(groups * side, dtype=np.int32).reshape(groups, side, 1)
    if trees == 1 or lines.size * side > _MAX_NUMBERED:
        # With one tree a place, no two slices travel together and steps would only break up runs.
        first, own = ends[:, :1] * trees, ends * trees
        return _except(lines, parents, -1, (first, own), (own + trees, first + side * trees))
    steps = np.arange(side - 1, dtype=np.int32)
    places = (np.arange(side)[:, None] + steps + 1) % side
    first = ends[..., None] * trees
    return _table(lines[:, places], parents[:, places], steps[:, None], first, first + trees)


def _except(child: Ints, parent: Ints, step: int, before: _Range, after: _Range) -> Edges:
    """Return runs over two ranges of trees, which leave out those that the child itself ends."""
    table = np.concatenate([_table(child, parent, step, *each) for each in (before, after)], axis=1)
    return table[:, table[FIRST] < table[STOP]]


def _table(*rows: Ints | Edges | int) -> Edges:
    return np.array(np.broadcast_arrays(*rows), dtype=np.int32).reshape(5, -1)


def _staged(roots: Ints, inward: Sequence[_Stage], outward: Sequence[_Stage]) -> LogicalTrees:
    """Join stages, which both phases list from the leaves to the root."""
    steps = sum(length for _, length in inward)
    return LogicalTrees(roots, _in_turn(inward), _in_turn(outward[::-1]), steps)


def _in_turn(stages: Sequence[_Stage]) -> Edges:
    """Join tables, with each one's steps after those of the one before."""
    table = np.concatenate([_NO_RUNS, *(runs for runs, _ in stages)], axis=1)
    start = taken = 0
    for runs, length in stages:
        steps = table[STEP, start : start + runs.shape[1]]
        steps[steps >= 0] += taken
        start += runs.shape[1]
        taken += length
    return table


def _above(node: int, count: int) -> int:
    """Return the parent of a node other than the top, in a binary tree numbered 1 to `count`."""
    while True:
        lowest = node & -node
        node = node ^ lowest | lowest << 1
        if node <= count:
            return node
