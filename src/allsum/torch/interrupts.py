"""Lets another thread see Ctrl-C.

DDP's backward pass and `Future.wait()` block inside torch, where Python runs no signal handler.
The interpreter still writes each signal's number to its wake-up descriptor. We set that only if
the program has not, and the program may replace it later.
"""

import os
import signal
import threading
from contextlib import suppress


class _Interrupts:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pipe: tuple[int, int] | None = None
        self._users = self._count = 0

    def acquire(self) -> None:
        """Begin to count. Only the main thread can set the descriptor."""
        with self._lock:
            self._users += 1
            if self._pipe or threading.current_thread() is not threading.main_thread():
                return
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
            theirs = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
            if theirs != -1:
                signal.set_wakeup_fd(theirs)

    def release(self) -> None:
        """Undo one `acquire`."""
        with self._lock:
            self._users -= 1
            if not self._users:
                self._close_pipe()

    def count(self) -> int:
        """Return how many signals so far have meant `KeyboardInterrupt`."""
        with self._lock, suppress(BlockingIOError):
            while self._pipe:
                received = os.read(self._pipe[0], 1 << 16).count(signal.SIGINT)
                if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                    self._count += received
        return self._count

    def reset_in_child(self) -> None:
        """Keep a forked child's signals out of the parent's pipe."""
        self._lock, self._users = threading.RLock(), 0
        self._close_pipe()

    def _close_pipe(self) -> None:
        if not self._pipe:
            return
        try:
            current = signal.set_wakeup_fd(-1)
        except ValueError:
            return  # This is not the main thread, so the pipe stays for the next group.
        if current != self._pipe[1]:
            signal.set_wakeup_fd(current)
        for end in self._pipe:
            os.close(end)
        self._pipe = None


interrupts = _Interrupts()
os.register_at_fork(after_in_child=interrupts.reset_in_child)
