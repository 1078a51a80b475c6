"""Closes what is still open when the process exits, after the program's own exit handlers."""

import atexit
import sys
import threading
from collections.abc import Callable

from allsum import _core
from allsum.errors import Error

# In the order opened. Ranks that closed their jobs in different orders would each keep relaying
# for the other.
_callbacks: dict[Callable[[], None], None] = {}
_child_crashed = False


def register(callback: Callable[[], None]) -> None:
    """Run `callback` at exit. If it raises an `allsum.Error`, the exit status is 1."""
    _callbacks[callback] = None
    process = sys.modules.get("multiprocessing.process")
    if process and process.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _end_child, exitpriority=-100)


def unregister(callback: Callable[[], None]) -> None:
    """Undo `register`."""
    _callbacks.pop(callback, None)


def crashed() -> bool:
    """Return whether the process is exiting because of an uncaught exception."""
    # An interactive prompt and pytest also set `last_value`, and carry on.
    exiting = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
    return _child_crashed or (exiting and getattr(sys, "last_value", None) is not None)


def _run_callbacks() -> bool:
    """Return whether all succeeded."""
    succeeded = True
    for callback in list(_callbacks):
        try:
            callback()
        except Error as error:
            print(f"allsum.{type(error).__name__} at exit: {error}", file=sys.stderr)
            succeeded = False
    return succeeded


def _end_child() -> None:
    """Run when the target of a `multiprocessing.Process` has returned or raised."""
    global _child_crashed
    from multiprocessing import get_start_method

    _child_crashed = not isinstance(sys.exception(), SystemExit | None)
    # A forked child may end without running atexit.
    if get_start_method() != "spawn" and not _run_callbacks():
        sys.exit(1)


class _AfterExitHandlers:
    """atexit releases the handlers' arguments once all handlers have run, whatever their order."""

    def __del__(self) -> None:
        if not _run_callbacks():
            _core.fail_at_exit()


atexit.register(lambda _: None, _AfterExitHandlers())
