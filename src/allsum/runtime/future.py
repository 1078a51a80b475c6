"""A call that is still running."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Generic, TypeVar

from allsum import errors
from allsum.runtime.calls import PendingCall

T = TypeVar("T")


class Future(Generic[T]):
    """What a call with `wait=False` returns. Leave its arrays alone until it is done."""

    __slots__ = ("_call", "_value")

    def __init__(self, call: PendingCall, value: T) -> None:
        self._call, self._value = call, value

    def done(self) -> bool:
        """Return whether the call has finished or failed."""
        return self._call.done()

    def result(self, timeout: float | timedelta | None = None) -> T:
        """Return what the blocking call would, or raise what it would.

        After `timeout` seconds this raises `TimeoutError` with no ranks, and the call goes on.
        """
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        if not self._call.wait(timeout):
            raise errors.TimeoutError(f"the call is still running after {timeout:g} s")
        return self._value


def call_of(future: Future[T]) -> PendingCall:
    """Return the core's call behind a future."""
    return future._call


class Computed(Future[Any]):
    """A future whose result `compute` gives once the call has finished."""

    __slots__ = ()

    def __init__(self, call: PendingCall, compute: Callable[[], Any]) -> None:
        super().__init__(call, compute)

    def result(self, timeout: float | timedelta | None = None) -> Any:
        return super().result(timeout)()
