"""Each classical algorithm, placed on a network's servers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from allsum.errors import InputError
from allsum.network.graph import Ints
from allsum.planning.classical.assembly import Variant, assemble
from allsum.planning.classical.layout import ServerLayout, layout_of
from allsum.planning.classical.logical_trees import (
    LogicalTrees,
    double_binary_tree,
    folded,
    rings,
    within_servers,
)
from allsum.planning.task import Task
from allsum.plans import Plan
from allsum.plans.collectives import COLLECTIVES, Collective

DEFAULT_SIZE_BYTES = 64 << 20
# The rows of a 2D torus take a run for each rank and place in a row, on each rail.
_MAX_ROW_RUNS = 2**20


@dataclass(frozen=True, slots=True)
class _Context:
    layout: ServerLayout
    collective: Collective
    root: int | None
    sides: tuple[int, int] | None
    variant: Variant

    @property
    def servers(self) -> Ints:
        """Each server's ranks. On each rail another of them comes first."""
        servers = self.layout.servers[:, self.variant.cycle or slice(None)]
        return np.roll(servers, -(self.variant.rail or 0), axis=1)

    def directed(self, grid: Ints) -> Ints:
        """Turn every ring of the grid around, in the copy that runs backwards."""
        return np.flip(grid) if self.variant.backwards else grid

    def split(self, count: int) -> tuple[Ints, Ints, Ints]:
        """Return `count` of the servers, the others, and the neighbour that each folds into."""
        everyone = np.arange(len(self.servers))
        extras = everyone[1::2][: len(everyone) - count]
        return np.delete(everyone, extras), extras, extras - 1

    def hierarchy(self, core: LogicalTrees, extras: Ints, partners: Ints) -> LogicalTrees:
        """Fold the extras into `core`, trees over servers, and go around inside each server."""
        any_root = self.collective.inward and self.collective.outward
        between = folded(core, extras, partners, extras_root=not any_root)
        return within_servers(
            self.servers[:, ::-1] if self.variant.backwards else self.servers, between
        )


def _ring(context: _Context) -> list[LogicalTrees]:
    return [
        rings(
            context.layout.ring_ranks if context.variant.rail is None else context.servers.ravel()
        )
    ]


def _hierarchical_ring(context: _Context) -> list[LogicalTrees]:
    everyone, *nobody = context.split(len(context.servers))
    return [context.hierarchy(rings(context.directed(everyone)), *nobody)]


def _halving_doubling(context: _Context) -> list[LogicalTrees]:
    rounds = len(context.servers).bit_length() - 1
    core, *extras = context.split(1 << rounds)
    torus = context.layout.torus
    # The first exchanges are the largest, so they go to the nearest servers.
    if torus is not None and torus.size == len(core):
        bits = [bit for side in torus.shape for bit in range(side.bit_length() - 2, -1, -1)]
        cube = torus.reshape([2] * rounds).transpose(np.argsort(bits, kind="stable").tolist())
    else:
        cube = core.reshape([2] * rounds).T
    return [context.hierarchy(rings(cube), *extras)]


def _double_binary_tree(context: _Context) -> list[LogicalTrees]:
    everyone = np.arange(len(context.servers))
    root = None if context.root is None else int(np.argwhere(context.servers == context.root)[0, 0])
    return [within_servers(context.servers, double_binary_tree(everyone, root))]


def _torus(context: _Context) -> list[LogicalTrees]:
    assert context.sides is not None
    cabled = context.layout.grid
    grid = np.arange(len(context.servers)).reshape(context.sides) if cabled is None else cabled
    # Where both dimensions have cables of their own, half the buffer starts along each.
    halves = [grid] if cabled is None or len(grid) == 1 else [grid, grid.T]
    return [
        rings(context.directed(context.servers[half].reshape(len(half), -1).T)) for half in halves
    ]


def _hra(context: _Context) -> list[LogicalTrees]:
    assert context.sides is not None
    core, *extras = context.split(context.sides[0] * context.sides[1])
    grid = core.reshape(context.sides) if context.layout.grid is None else context.layout.grid
    halves = [grid.T, grid] if len(grid) > 1 and context.layout.ports > 1 else [grid.T]
    return [context.hierarchy(rings(context.directed(half)), *extras) for half in halves]


_ALGORITHMS: dict[str, Callable[[_Context], list[LogicalTrees]]] = {
    "ring": _ring,
    "halving-doubling": _halving_doubling,
    "double-binary-tree": _double_binary_tree,
    "hierarchical-ring": _hierarchical_ring,
    "2d-torus": _torus,
    "2d-hra": _hra,
}


def names_for(collective: Collective) -> list[str]:
    """Return the algorithms that have a form for the collective."""
    if collective.personal:
        return []
    # Two binary trees cannot give every rank a share of its own.
    own_shares = collective.inward != collective.outward and not collective.rooted
    return [name for name in _ALGORITHMS if not (own_shares and name == "double-binary-tree")]


def grid_for(name: str, task: Task, size_bytes: int | None) -> tuple[int, int] | None:
    """Return the rows and columns of servers, if the algorithm has a grid.

    Nothing else in a plan depends on the size.
    """
    if name not in ("2d-torus", "2d-hra"):
        return None
    layout = layout_of(task.network, task.graph)
    if layout.grid is not None:
        return len(layout.grid), len(layout.grid.T)
    model = layout.model(DEFAULT_SIZE_BYTES if size_bytes is None else size_bytes)
    if name == "2d-hra":
        return model.hra_grid()
    copies = max(map(len, layout.rails), default=1)
    return model.torus_grid(max(_MAX_ROW_RUNS / model.ranks / copies, 8 * model.gpus))


def _build(name: str, task: Task, size_bytes: int | None = None, both_ways: bool = False) -> Plan:
    if name not in names_for(task.collective):
        known = ", ".join(each.name for each in COLLECTIVES.values() if name in names_for(each))
        raise InputError(
            f"there is no {name} algorithm for {task.collective.name}; use 'trees' "
            f"({name} does {known})"
        )
    layout, sides = layout_of(task.network, task.graph), grid_for(name, task, size_bytes)

    def trees_for(variant: Variant) -> list[LogicalTrees]:
        return _ALGORITHMS[name](_Context(layout, task.collective, task.root, sides, variant))

    return replace(assemble(layout, task, trees_for, both_ways), algorithm=name)


def two_way_packings(task: Task) -> list[Plan]:
    """Return packings in which half the buffer goes around the rings of a cabled grid each way.

    On even links they fill the network from the first step, which few trees cannot. There are
    none for other networks, or where the second direction gains nothing.
    """
    if task.collective.personal or layout_of(task.network, task.graph).grid is None:
        return []
    one_way, two_way = (_build("2d-hra", task, both_ways=both) for both in (False, True))
    return [replace(two_way, algorithm="trees")] if two_way.rate > one_way.rate else []


# Each takes a task and perhaps a size. Its plan has the rate that the links' loads allow, and no
# certificate.
BUILDERS = {name: partial(_build, name) for name in _ALGORITHMS}
