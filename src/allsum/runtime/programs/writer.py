"""Writes what csrc/base/serial.h reads."""

from array import array
from collections.abc import Sequence


class Writer:
    """A growing sequence of 64-bit words."""

    def __init__(self, *values: int) -> None:
        self._words = array("Q", values)

    def add(self, *values: int) -> None:
        """Append numbers."""
        self._words.extend(values)

    def add_list(self, values: Sequence[int]) -> None:
        """Append a length, then the numbers."""
        self.add(len(values), *values)

    def __bytes__(self) -> bytes:
        return self._words.tobytes()
