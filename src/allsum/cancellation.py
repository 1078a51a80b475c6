"""Stopping a long computation, such as planning, from another thread.

The computing thread enters `cancelled_by(event)`, and its long loops call `check_cancelled()`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_event: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)


class Cancelled(BaseException):
    """The result is no longer wanted. Like `KeyboardInterrupt`, it passes `except Exception`."""


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Run the block on this thread, and leave it early, without an error, once `event` is set."""
    token = _event.set(event)
    try:
        yield
    except Cancelled:
        if not event.is_set():
            raise
    finally:
        _event.reset(token)


def check_cancelled() -> None:
    """Raise `Cancelled` if this thread is inside `cancelled_by`, and its event is set."""
    event = _event.get()
    if event is not None and event.is_set():
        raise Cancelled
