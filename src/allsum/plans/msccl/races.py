"""Finds accesses to one chunk that nothing orders, which a single interleaving would not show.

An *event* is one chunk handled by one block. Each follows its block's last event, and perhaps the
event that sent its chunk and the event that it waited for. Two accesses, one of them a write, are
safe only if a chain of such links leads from the earlier to the later.
"""

from array import array

import numpy as np

_CLOCK_CELLS = 2**24


class History:
    """The events of one run, numbered from 1. Event 0 stands for none."""

    def __init__(self) -> None:
        self.blocks = array("i", [-1])
        self._causes = array("i", [0, 0, 0])
        self._levels = array("i", [0])
        self._pairs = array("i")
        self._accesses: dict[object, list[int]] = {}  # The last write, then the reads since.

    def add(self, block: int, previous: int, sender: int, awaited: int) -> int:
        """Record an event and return its number."""
        levels = self._levels
        levels.append(max(levels[previous], levels[sender], levels[awaited]) + 1)
        self._causes.extend((previous, sender, awaited))
        self.blocks.append(block)
        return len(levels) - 1

    def access(self, event: int, cell: object, writes: bool) -> None:
        """Record that the event reads or writes a chunk."""
        earlier = self._accesses.setdefault(cell, [0])
        for other in earlier if writes else earlier[:1]:
            if other and self.blocks[other] != self.blocks[event]:
                self._pairs.extend((other, event))
        if writes:
            earlier.clear()
        earlier.append(event)

    def first_race(self) -> tuple[int, int] | None:
        """Return two events that race. Vector clocks are kept for a few blocks at a time."""
        causes, blocks = np.array(self._causes).reshape(-1, 3), np.array(self.blocks)
        pairs = np.array(self._pairs).reshape(-1, 2)
        pairs = pairs[~(causes[pairs[:, 1]] == pairs[:, :1]).any(axis=1)]
        order = np.argsort(self._levels, kind="stable")
        levels = np.split(order, np.cumsum(np.bincount(self._levels))[:-1])[1:]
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
