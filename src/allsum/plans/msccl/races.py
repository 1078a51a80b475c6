"""Finds accesses to one chunk that nothing orders, which a single interleaving would not show.

An *event* is one chunk handled by one block. Each follows its block's last event, and perhaps the
event that sent its chunk and the event that it waited for. Two accesses, one of them a write, are
safe only if a chain of such links leads from the earlier to the later.
"""

from array import array

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from allsum.network.graph import Ints

_CLOCK_CELLS = 2**24


class History:
    """The events of one run, numbered from 1. Event 0 stands for none."""

    def __init__(self) -> None:
        self.blocks = array("i", [-1])
        self._causes = array("i", [0, 0, 0])
        self._levels = array("i", [0])
        self._writers = array("i", [0])  # Who wrote what each event read, if known to be earlier.
        self._awaited: dict[tuple[int, int], int] = {}  # One block's latest wait for another.
        self._pairs = array("i")
        self._accesses: dict[object, list[int]] = {}  # The last write, then the reads since.

    def add(self, block: int, previous: int, sender: int, awaited: int) -> int:
        """Record an event and return its number."""
        levels = self._levels
        levels.append(max(levels[previous], levels[sender], levels[awaited]) + 1)
        self._causes.extend((previous, sender, awaited))
        self.blocks.append(block)
        self._writers.append(0)
        if awaited > self._awaited.get(key := (block, self.blocks[awaited]), 0):
            self._awaited[key] = awaited
        return len(levels) - 1

    def access(self, event: int, cell: object, writes: bool) -> None:
        """Record that the event reads or writes a chunk."""
        earlier = self._accesses.setdefault(cell, [0])
        block = self.blocks[event]
        for other in earlier if writes else earlier[:1]:
            theirs = self.blocks[other]
            if theirs != block and other > self._awaited.get((block, theirs), 0):
                self._pairs.extend((other, event))
            elif not writes:
                self._writers[event] = other
        if writes:
            earlier.clear()
        earlier.append(event)

    def first_race(self) -> tuple[int, int] | None:
        """Return two events that race. Vector clocks are kept for a few blocks at a time."""
        causes, blocks = np.array(self._causes).reshape(-1, 3), np.array(self.blocks)
        order = np.argsort(self._levels, kind="stable")
        levels = np.split(order, np.cumsum(np.bincount(self._levels))[:-1])[1:]
        pairs = np.array(self._pairs, dtype=np.intp).reshape(-1, 2)
        pairs = _unexplained(pairs, np.column_stack([causes[:, 1], self._writers]), levels)
        watched, width = np.unique(blocks[pairs[:, 0]]), max(1, _CLOCK_CELLS // len(blocks))
        for start in range(0, len(watched), width):
            batch = watched[start : start + width]
            clocks = np.zeros((len(blocks), len(batch)), dtype=np.int32)
            own = np.flatnonzero(np.isin(blocks, batch))
            clocks[own, np.searchsorted(batch, blocks[own])] = own
            for events in levels:
                clocks[events] = np.maximum(clocks[events], clocks[causes[events]].max(axis=1))
            first, second = pairs[np.isin(blocks[pairs[:, 0]], batch)].T
            unordered = clocks[second, np.searchsorted(batch, blocks[first])] < first
            if unordered.any():
                return int(first[unordered][0]), int(second[unordered][0])
        return None


def _unexplained(pairs: Ints, sources: Ints, levels: list[Ints]) -> Ints:
    """Drop the pairs that the flow of their own chunk orders, which is nearly all of them.

    `sources` holds the events that each event got its data from. A flow is small, so a few words
    can say which of its events lie behind another, where a clock needs an entry for every block.
    """
    if not len(pairs):
        return pairs
    count, (later, column) = len(sources), np.nonzero(sources)
    links = coo_array((np.ones(len(later), bool), (later, sources[later, column])), (count, count))
    flows = connected_components(links, directed=False)[1]
    watched = np.unique(pairs[:, 0])
    watched = watched[np.argsort(flows[watched], kind="stable")]
    places = np.arange(len(watched)) - np.searchsorted(flows[watched], flows[watched])
    width = min(int(places.max()) // 64 + 1, max(1, _CLOCK_CELLS // count))
    watched, places = watched[places < 64 * width], places[places < 64 * width]
    words, bits = np.zeros(count, np.intp), np.zeros(count, np.uint64)
    words[watched], bits[watched] = places // 64, np.uint64(1) << (places % 64).astype(np.uint64)
    behind = np.zeros((count, width), np.uint64)
    behind[watched, words[watched]] = bits[watched]
    for events in levels:
        behind[events] |= behind[sources[events, 0]] | behind[sources[events, 1]]
    first, second = pairs.T
    ordered = (flows[first] == flows[second]) & (behind[second, words[first]] & bits[first] > 0)
    left: Ints = pairs[~ordered]
    return left
