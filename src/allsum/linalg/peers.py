"""Keeps the ranks of a solve together: whatever fails on one is raised on all."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from allsum.errors import Error, InputError
from allsum.linalg.csr import Array
from allsum.runtime.communicator import Communicator

_MESSAGE_BYTES = 400


class Peers:
    """The ranks of `comm`. A failure here is held back until the next exchange tells the others."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._failure: Exception | None = None
        self._shared = False

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Abort the group on what cannot wait for an exchange, such as Ctrl-C."""
        try:
            yield
        except BaseException as error:
            if not self._shared and not isinstance(error, Error):
                self._comm.abort(f"its solve ended with {error!r}")
            raise

    @contextlib.contextmanager
    def agreeing(self) -> Iterator[None]:
        """Leave the block on every rank, or raise on every rank."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
        if self._comm.all_reduce(np.array([self._failure is not None], np.uint8), "max")[0]:
            raise self._share_failure()

    def deferring(self, hook: Callable[..., object]) -> Callable[..., None]:
        """Wrap one of the caller's hooks."""

        def call(*arguments: Any) -> None:
            try:
                if self._failure is None:
                    hook(*arguments)
            except Exception as error:
                self._failure = error

        return call

    def sum(self, data: bytes) -> Array:
        """Return the sums of the ranks' floats."""
        failed = self._failure is not None
        sums: Array = self._comm.all_reduce(np.append(np.frombuffer(data), failed))
        if sums[-1]:
            raise self._share_failure()
        return sums[:-1]

    def largest(self, value: float) -> float:
        """Return the largest of the ranks' values."""
        return float(self._comm.all_reduce(np.array([value]), "max")[0])

    def compare(self, rows: int, seed: int, same: Mapping[str, Any]) -> tuple[list[int], int]:
        """Return every rank's rows and the first rank's seed. Raise unless the rest agree."""
        digests = [
            zlib.crc32(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
            for value in same.values()
        ]
        table = self._comm.all_gather(np.array([rows, seed, *digests], np.uint64))
        for (name, value), column in zip(same.items(), table.T[2:], strict=True):
            if differing := np.flatnonzero(column != column[0]).tolist():
                mine = "" if isinstance(value, np.ndarray) else f"; here it is {value!r}"
                raise InputError(
                    f"{name} must be the same on every rank, but differs between ranks 0 and "
                    f"{differing[0]}{mine}"
                )
        return table[:, 0].tolist(), int(table[0, 1])

    def _share_failure(self) -> Exception:
        failure, text = self._failure, ""
        if failure is not None:
            text = f"I{failure}" if isinstance(failure, InputError) else f"E{failure!r}"
        message = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        messages = self._comm.all_gather(np.frombuffer(message, np.uint8))
        self._shared = True
        if failure is not None:
            return failure
        rank = np.flatnonzero(messages[:, 0])[0]
        text = messages[rank].tobytes().rstrip(b"\0").decode(errors="replace")
        if text[0] == "I":
            return InputError(f"on rank {rank}, {text[1:]}")
        return Error(f"the solve ended because rank {rank} raised {text[1:]}")
