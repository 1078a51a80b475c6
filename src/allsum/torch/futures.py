"""Completes torch's futures as their calls end.

A future's callbacks run on the thread that completes it, and may start another call and wait for
that one's future. So a thread hands the watch to another before it completes one, and there are as
many threads as callbacks that wait at once. None exists until a future is asked for.
"""

import threading
import time
from typing import Protocol

from allsum import _core
from allsum.torch.interrupts import interrupts

_ROUND_S = 0.1  # Between looks for Ctrl-C and for warnings to print.
_JOIN_S = 5.0


class Promise(Protocol):
    """A call that has a future."""

    def has_ended(self) -> bool: ...
    def fulfil(self) -> None: ...
    def attend(self, interrupted: bool) -> None: ...


class FutureCompleter:
    """Serves all the groups of one job."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._pending: dict[Promise, None] = {}
        self._threads: list[threading.Thread] = []
        self._turns = threading.Semaphore(0)
        self._resting = 0
        self._watched = self._closed = False
        self._interrupts, self._next_round = 0, 0.0
        interrupts.acquire()

    def add(self, promise: Promise) -> None:
        """Fulfil the promise when its call has ended, which may be here and now."""
        with self._lock:
            # Checked under the lock, or the watcher might miss both the promise and its end.
            if not promise.has_ended():
                if not self._pending:
                    self._interrupts = interrupts.count()
                self._pending[promise] = None
                return self._hand_over()
        promise.fulfil()

    def claim(self, promise: Promise) -> bool:
        """Return whether the caller, and so no thread of ours, is to fulfil it."""
        with self._lock:
            return self._pending.pop(promise, False) is None

    def close(self) -> None:
        """Call once the job's calls have ended.

        A thread that is still inside torch when the interpreter exits would abort the process.
        """
        with self._lock:
            self._closed = True
            if self._resting:
                self._turns.release(self._resting)
            self._resting = 0
        deadline = time.monotonic() + _JOIN_S
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        interrupts.release()

    def _hand_over(self) -> None:
        """With the lock held, see that a thread watches if there is anything to watch."""
        if self._watched or not self._pending:
            return
        self._watched = True
        if self._resting:
            self._resting -= 1
            self._turns.release()
        else:
            thread = threading.Thread(target=self._serve, name="allsum futures", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        while True:
            if promise := self._watch():
                promise.fulfil()
            del promise  # A resting thread must not keep tensors alive.
            with self._lock:
                if self._closed:
                    return
                self._resting += 1
            self._turns.acquire()

    def _watch(self) -> Promise | None:
        """Return a promise whose call has ended, or None once there are none to wait for."""
        seen = self._engine.await_finished(0, 0.0)
        while True:
            with self._lock:
                ended = next((each for each in self._pending if each.has_ended()), None)
                if ended or not self._pending:
                    if ended:
                        del self._pending[ended]
                    self._watched = False
                    self._hand_over()
                    return ended
            if time.monotonic() >= self._next_round:
                self._make_round()
            seen = self._engine.await_finished(seen, _ROUND_S)

    def _make_round(self) -> None:
        self._next_round = time.monotonic() + _ROUND_S
        with self._lock:
            before, self._interrupts = self._interrupts, interrupts.count()
            interrupted, pending = self._interrupts != before, list(self._pending)
        for promise in pending:
            promise.attend(interrupted)
