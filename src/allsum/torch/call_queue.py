"""Runs the calls that need a thread of Python, such as those on a GPU's tensors, in order."""

import threading
from collections import deque
from collections.abc import Callable

from allsum.runtime.calls import PendingCall

Job = Callable[[], object]


class QueuedCall:
    """A job of a `CallQueue`. It has the methods of the core's pending calls."""

    peer = 0

    def __init__(self, job: Job) -> None:
        self._job: Job | None = job
        self._ended = threading.Event()
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Return whether it has ended, well or not."""
        return self._ended.is_set()

    def failed(self) -> bool:
        """Return whether it has ended with an error."""
        return self._error is not None

    def await_end(self, timeout_s: float | None = None) -> bool:
        """Return whether it ended in time, well or not."""
        return self._ended.wait(timeout_s)

    def error(self) -> BaseException | None:
        """Return what `wait` would raise."""
        return self._error

    def wait(self, timeout_s: float | None = None) -> bool:
        """Return whether it ended in time, or raise its error."""
        ended = self.await_end(timeout_s)
        if ended and self._error:
            raise self._error
        return ended

    def then(self, callback: Job) -> None:
        """Run `callback` after the end, on a thread of its own, so it may wait for later jobs."""
        _start(lambda: (self._ended.wait(), callback()), "allsum futures")

    def run(self) -> None:
        """Do the job, and let go of its tensors."""
        assert self._job
        try:
            self._job()
        except BaseException as error:
            self._error = error
        self._job = None
        self._ended.set()


AnyCall = PendingCall | QueuedCall


class CallQueue:
    """It has a thread only while it is `busy`. The process waits for that thread at exit."""

    def __init__(self) -> None:
        self.busy = False
        self._lock = threading.Lock()
        self._waiting: deque[QueuedCall] = deque()

    def start(self, job: Job) -> QueuedCall:
        """Do a job after the earlier ones, without waiting."""
        call = QueuedCall(job)
        with self._lock:
            self._waiting.append(call)
            was_busy, self.busy = self.busy, True
        if not was_busy:
            _start(self._serve, "allsum calls")
        return call

    def run(self, job: Job) -> None:
        """Do a job after the earlier ones, and wait. With none of those, do it on this thread."""
        with self._lock:
            was_busy, self.busy = self.busy, True
        if was_busy:
            self.start(job).wait()
            return
        try:
            job()
        finally:
            with self._lock:
                self.busy = more = bool(self._waiting)
            if more:
                _start(self._serve, "allsum calls")

    def drain(self, timeout_s: float | None = None) -> bool:
        """Return whether the jobs so far have ended in time."""
        return not self.busy or self.start(lambda: None).wait(timeout_s)

    def _serve(self) -> None:
        while True:
            with self._lock:
                self.busy = bool(self._waiting)
                if not self.busy:
                    return
                call = self._waiting.popleft()
            call.run()


def _start(target: Job, name: str) -> None:
    try:
        threading.Thread(target=target, name=name, daemon=False).start()
    except RuntimeError:  # The system has no room for a thread, or Python is exiting.
        target()
