"""The packet rules: each function returns the `terms` of a `Schedule`.

In reverse carpooling a relay XORs two values that travel opposite ways, and each side cancels the
one that it knows. Both halves of a value take the same steps, one right after the other.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allsum.coded.model import NO_PIECE, Medium, Numbers

_HALVES = np.array([0, 1])


def all_gather(nodes: int, load: int, distance: int, coded: bool) -> Numbers:
    """All-gather on a ring whose node 0 holds the files 0 to `load` - 1."""
    files = _gather_rounds(nodes, load, distance, coded)
    return _pieces(files[:, None, :], _HALVES[:, None]).reshape(-1, 2)


def torus_all_gather(medium: Medium, coded: bool) -> Numbers:
    """Gather half 0 along rows and then columns, and half 1 along columns and then rows.

    In the second phase a packet for the column and one for the row are XORed together: a neighbour
    in either line could have made the one that is not meant for it.
    """
    rows, columns = medium.rows, medium.columns
    across = _gather_rounds(columns, 1, medium.distance, coded)
    down = _gather_rounds(rows, 1, medium.distance, coded)
    # A bundle is a whole row or column, which goes out one value after the other.
    row_bundles = _bundles(down, columns, np.arange(columns))
    column_bundles = _bundles(across, 1, np.arange(rows) * columns)
    lines = [across, _bundles(down, columns, np.array([0]))[:, 0]]
    if not coded:
        orders = [lines[0], *row_bundles], [lines[1], *column_bundles]
        files = min(map(np.concatenate, orders), key=len)
        return _pieces(files[:, None, :], _HALVES[:, None]).reshape(-1, 2)
    packets = [_side_by_side([_pieces(line, half)]) for half, line in enumerate(lines)]
    for turn in range(max(len(down), len(across))):
        both = enumerate((row_bundles, column_bundles))
        packets.append(_side_by_side([_pieces(b[turn], half) for half, b in both if turn < len(b)]))
    return np.concatenate(packets)


def _gather_rounds(nodes: int, load: int, distance: int, coded: bool) -> Numbers:
    """Return, for each round, the one or two files that node 0 sends."""
    missing = nodes - load
    if coded:
        rounds = -(-missing // (2 * distance))
    else:
        overheard = max(0, distance - load + 1)  # Behind the holders, from the first broadcast.
        rounds = min(missing, max(1, -(-(missing - overheard) // distance)))
    reach = np.arange(rounds) * distance
    first, last = -reach % nodes, (load - 1 + reach) % nodes
    return np.stack([first, np.where(coded & (first != last), last, NO_PIECE)], axis=1)


def _bundles(lines: Numbers, stride: int, members: Numbers) -> Numbers:
    files = lines[:, None, :] * stride + members[:, None]
    return np.where(lines[:, None, :] == NO_PIECE, NO_PIECE, files)


def _pieces(values: Numbers, half: Numbers | int) -> Numbers:
    return np.where(values == NO_PIECE, NO_PIECE, values * 2 + half)


def _side_by_side(parts: Sequence[Numbers]) -> Numbers:
    terms = np.full((max(map(len, parts)), 4), NO_PIECE)
    for place, part in enumerate(parts):
        terms[: len(part), 2 * place : 2 * place + 2] = part
    return terms


class Gap(NamedTuple):
    """Consecutive nodes that do not hold file 0."""

    after: int  # The holder on their left.
    length: int
    run: int  # The holders in a row on the side that has fewer.


def place(nodes: int, load: int, runs: int) -> tuple[tuple[int, ...], list[Gap]]:
    """Cut a file's holders into even runs. Return node 0's files, and the gaps between runs."""
    lengths = [
        [(total + runs - 1 - j) // runs for j in range(runs)] for total in (load, nodes - load)
    ]
    holders: list[int] = []
    gaps, start = [], 1 - lengths[0][0]
    for j, (run, gap) in enumerate(zip(*lengths, strict=True)):
        holders += range(start, start + run)
        gaps.append(Gap(start + run - 1, gap, min(run, lengths[0][(j + 1) % runs])))
        start += run + gap
    return tuple(sorted(-holder % nodes for holder in holders)), gaps


def best_runs(nodes: int, load: int, distance: int) -> int:
    """Return the least number of runs that makes the coded all-to-all cheapest."""

    def cost(runs: int) -> int:
        # Longer runs and gaps come first, so the gaps are of at most four kinds.
        run, long_runs = divmod(load, runs)
        gap, long_gaps = divmod(nodes - load, runs)
        between_long = max(long_runs - 1, 0)
        edges = sorted({0, between_long, long_gaps, runs})
        return sum(
            (end - j) * _gap_packets(gap + (j < long_gaps), run + (j < between_long), distance)
            for j, end in pairwise(edges)
        )

    return min(range(1, min(load, nodes - load) + 1), key=cost, default=1)


def _gap_packets(length: int, run: int, distance: int) -> int:
    """Return how many packets `all_to_all` would make for a gap, without making them."""
    place = np.arange(1, length + 1)
    away, spare = np.minimum(place, length + 1 - place), run - 1
    if distance > 3 * spare:
        return int(np.where(away <= spare, 1, 1 - (-away // distance)).sum())
    first = min(distance, spare)
    second = first + min(distance, first + spare)
    return int((1 + (away > first) - (-np.maximum(away - second, 0) // distance)).sum())


def all_to_all(nodes: int, gaps: Sequence[Gap], distance: int, coded: bool) -> Numbers:
    """Serve each gap from its two ends.

    Every value makes its first hop, nearest targets first, then its second, and so on. A packet
    thus comes long after those that it depends on.
    """
    routes = _routes(gaps)
    packets = [np.empty((0, 2), np.int64)]
    for live, covered, plain in _hops(routes.away, routes.run, distance, coded):
        away = routes.away[live]
        right = ((-covered - routes.left_end[live]) % nodes) * nodes + (away - covered) % nodes
        left = ((covered - routes.right_end[live]) % nodes) * nodes + (covered - away) % nodes
        right, left = right * 2 + routes.right_half[live], left * 2 + routes.left_half[live]
        hop = np.full((len(live), 2, 2), NO_PIECE)
        hop[:, 0, 0], hop[:, 0, 1], hop[:, 1, 0] = right, np.where(plain, NO_PIECE, left), left
        packets.append(hop[np.stack([np.ones_like(plain), plain], axis=1)])
    return np.concatenate(packets)


class _Routes(NamedTuple):
    """Pairs of pieces that go equally far, one to the right and one to the left."""

    away: Numbers
    run: Numbers
    left_end: Numbers
    right_end: Numbers
    right_half: Numbers
    left_half: Numbers


def _routes(gaps: Sequence[Gap]) -> _Routes:
    after, length, run = np.array(gaps, np.int64).T
    gap = np.repeat(np.arange(len(gaps)), length)
    index = np.arange(len(gap)) - np.repeat(np.cumsum(length) - length, length)
    order = np.argsort(index // 2, kind="stable")
    gap, index = gap[order], index[order]
    # The middle node of an odd gap gets one half from each end.
    middle = (index == length[gap] - 1) & (index % 2 == 0)
    right_end = after + length + 1
    return _Routes(
        index // 2 + 1, run[gap], after[gap], right_end[gap], index % 2, index % 2 + middle
    )


def _hops(
    away: Numbers, run: Numbers, distance: int, coded: bool
) -> Iterator[tuple[Numbers, Numbers, NDArray[np.bool_]]]:
    """Yield, hop by hop, the routes under way, how far they have come, and which go uncoded."""
    live, covered = np.arange(len(away)), np.zeros_like(away)
    while len(live):
        spare = run[live] - 1
        # A value is known on an arc of covered + run nodes, and only those can cancel it.
        worth_two = (covered == 0) & (away[live] > spare) & (distance > 3 * spare)
        plain = worth_two | (not coded)
        yield live, covered, plain
        covered = covered + np.where(plain, distance, np.minimum(distance, covered + spare))
        going = covered < away[live]
        live, covered = live[going], covered[going]
