"""One rank's buffers for a collective, and the result that it must get.

Inputs are small whole numbers, so that float32 sums are exact in any order. They come from a random
table of prime length that each rank enters at its own place: they differ by rank and position, and
every rank can work out every result.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from allsum.lab.bench.settings import ELEMENT_BYTES

Array = NDArray[np.float32]
Allocator = Callable[[tuple[int, ...], type[np.float32]], Array]

_TABLE = np.random.default_rng(0).integers(1, 4096, 65521).astype(np.float32)
_RANK_STRIDE = 4099
_IN_PLACE = ("all-reduce", "broadcast", "reduce")


def _values(ranks: Iterable[int], start: int, count: int) -> Array:
    """Return `count` elements from `start` of the sum of these ranks' inputs."""
    period = np.zeros_like(_TABLE)
    for rank in ranks:
        period += np.roll(_TABLE, -(start + rank * _RANK_STRIDE))
    return np.resize(period, count)


class Operands:
    """Rank 0 is the root, and sends to `receiver`. `expected` is None where no result is due.

    `call` is the collective, or in a send this rank's part: "send", "recv" or "" for none.
    """

    def __init__(
        self,
        collective: str,
        size_bytes: int,
        rank: int,
        ranks: int,
        receiver: int,
        empty: Allocator = np.empty,
    ) -> None:
        self.call = collective
        if collective == "send":
            self.call = {0: "send", receiver: "recv"}.get(rank, "")
        self.receiver = receiver
        count = size_bytes // ELEMENT_BYTES
        part, everyone = count // ranks, range(ranks)
        shape: tuple[int, ...] = (count,)
        match collective:
            case "all-reduce" | "reduce":
                expected = _values(everyone, 0, count)
            case "all-gather" | "gather":
                shape = (part,)
                expected = np.stack([_values([other], 0, part) for other in everyone])
            case "reduce-scatter" | "scatter":
                shape = (ranks, part)
                expected = _values([0] if collective == "scatter" else everyone, rank * part, part)
            case "all-to-all":
                shape = (ranks, part)
                expected = np.stack([_values([other], rank * part, part) for other in everyone])
            case _:
                expected = _values([0], 0, count)
        self.source, self.result = empty(shape, np.float32), empty(expected.shape, np.float32)
        self.source[...] = _values([rank], 0, self.source.size).reshape(shape)
        only = {"reduce": 0, "gather": 0, "send": receiver}.get(collective, rank)
        self.expected = expected if rank == only else None

    def reset(self) -> None:
        """Put the input back for a collective that works in place; else overwrite the result."""
        self.result[...] = self.source if self.call in _IN_PLACE else -1

    def count_wrong(self) -> int:
        """Return how many elements of the result are wrong."""
        return 0 if self.expected is None else int(np.count_nonzero(self.result != self.expected))
