"""What a ring asks of its communicator: agreement, news of faults, and TCP when all else fails.

These are allsum's own calls, in order with the user's. Each carries words that say what it is for,
and ranks whose words differ raise `MismatchError`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allsum import _core
from allsum.errors import Error
from allsum.runtime.arrays import OPS, TYPES
from allsum.runtime.codes import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.group import Group


class Control:
    """A communicator, seen from inside."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    @property
    def group(self) -> Group:
        """Never kept, since `replan` gives the communicator a new group in a new job."""
        return group_of(self.comm)

    def share(self, what: str, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Return a row of each rank's numbers."""
        rows = np.empty((self.comm.size, len(numbers)), np.int64)
        self.all_gather(what, np.array(numbers, np.int64), rows)
        return rows

    def all_gather(self, what: str, own: NDArray[Any], out: NDArray[Any]) -> None:
        self.group.native.run(ALL_GATHER, 0, 0, 0, own, out, what, 0, _core.INTERNAL)

    def all_to_all(self, what: str, parts: list[NDArray[Any]], out: list[NDArray[Any]]) -> None:
        flags = _core.INTERNAL | _core.UNEVEN
        self.group.native.run(ALL_TO_ALL, 0, 0, 0, parts, out, what, 0, flags)

    def start_max(self, what: str, x: NDArray[Any], timeout_s: float) -> _core.Call:
        """Begin to replace `x` by the greatest of every rank's."""
        code, flags, native = TYPES[x.dtype][0], _core.INTERNAL, self.group.native
        return native.start(ALL_REDUCE, code, OPS["max"], 0, x, x, what, 0, flags, timeout_s)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Mark steps that all ranks take together: one that is thrown out tells the others."""
        try:
            yield
        except Error:
            raise
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            self.comm.abort("it was interrupted" if interrupted else f"it raised {error!r}")
            raise

    def raise_fault(self) -> None:
        """Raise if the communicator has failed or been closed."""
        if fault := self.group.native.fault():
            raise self.group.messages.error(fault)
