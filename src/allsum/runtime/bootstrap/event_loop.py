"""Runs start-up's coroutines for a blocking caller, which Ctrl-C must still interrupt."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_TICK_S, _CLEAN_UP_S = 0.1, 0.3


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Run on an event loop of its own, which takes another thread if the caller's has one."""
    loop = asyncio.SelectorEventLoop()
    task = loop.create_task(work)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(loop, task)
    return _run_here(loop, task)


def _run_here(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[T]") -> T:
    def tick() -> None:  # A signal that another thread has caught does not wake the loop.
        loop.call_later(_TICK_S, tick)

    with contextlib.closing(loop):
        tick()
        try:
            return loop.run_until_complete(task)
        finally:
            if task.cancel():  # Ctrl-C, or another signal's exception, has stopped the loop.
                loop.run_until_complete(asyncio.wait([task], timeout=_CLEAN_UP_S))


def _run_in_thread(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[T]") -> T:
    def serve() -> None:
        with contextlib.suppress(BaseException):  # The task holds it.
            _run_here(loop, task)

    thread = threading.Thread(target=serve, name="allsum start-up", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            thread.join(_TICK_S)
    except BaseException:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)
        thread.join(_CLEAN_UP_S)
        raise
    return task.result()
