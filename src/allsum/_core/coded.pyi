"""Reliable multicast of XOR-coded streams. One thread at a time may use a channel."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

HEADER_BYTES: int

def siphash(key: bytes, message: bytes, /) -> int: ...

class State(Enum):
    WORKING = 0
    DECODED = 1
    DONE = 2
    GAVE_UP = 3

class Program:
    def __init__(self, words: bytes, /) -> None: ...
    @property
    def scratch(self) -> int:
        """How many stripes of scratch memory it needs."""

class Channel:
    """It takes over its descriptors. `heard` holds each neighbour, with the socket for it."""

    def __init__(
        self,
        key: bytes,
        node: int,
        socket: int,
        heard: Sequence[tuple[int, int]],
        datagram_bytes: int,
        buffer_bytes: int,
        window: int,
        /,
    ) -> None: ...
    def begin(
        self,
        program: Program,
        given: Sequence[NDArray[np.uint8]],
        wanted: NDArray[np.uint8],
        stripe_bytes: int,
        /,
    ) -> None:
        """Each row of an array is a value. They are held until `end`."""

    def work(self, limit_s: float, patience_s: float, /) -> State:
        """Work without the GIL until the state changes, or for `limit_s`."""

    def give_up(self) -> None: ...
    def end(self) -> None: ...
    def counts(self) -> tuple[int, int, int, int]:
        """Return the last call's stream bytes, bytes sent, repairs and datagrams ignored."""
