"""Completes torch's futures as their calls end.

A future's callbacks run on the thread that completes it, and may start another call and wait for
that one's future. So this is a leader/followers pool: one thread waits on the core's completion
queue, and promotes another before it completes a future. There are as many threads as callbacks
that wait at once, and none until a future is asked for.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import islice

import torch
from torch import Tensor

from allsum import _core
from allsum.torch import compat
from allsum.torch.call_queue import AnyCall, QueuedCall
from allsum.torch.interrupts import interrupts

_POLL_S = 0.1  # Between checks for Ctrl-C, and for warnings to log.
_POLLED_PROMISES = 64  # Only the oldest are checked for warnings.
_JOIN_S = 5.0


class Promise:
    """A future, and the calls that it waits for. `result` finishes them, and gives its value."""

    def __init__(
        self,
        group: _core.Group,
        calls: Sequence[AnyCall],
        outputs: list[Tensor],
        result: Callable[[], object],
    ) -> None:
        self.group = group
        self._calls = deque(call for call in calls if not isinstance(call, QueuedCall))
        self._queued = [call for call in calls if isinstance(call, QueuedCall)]
        # With its devices named, torch orders a callback's kernels before those of any waiter.
        self._devices = list({tensor.device for tensor in outputs if tensor.is_cuda})
        self._trigger, self.future = compat.future_of(result, self._devices)

    def queued_call(self) -> QueuedCall | None:
        """Return a call that Python runs, and that has not ended."""
        return next((call for call in self._queued if not call.done()), None)

    def running_call(self) -> _core.PendingCall | None:
        """Return the core's first unfinished call. Only the completer asks, under its lock."""
        while self._calls and self._calls[0].done():
            self._calls.popleft()
        return self._calls[0] if self._calls else None

    def fulfil(self) -> None:
        """Complete the future, which runs its callbacks on this thread."""
        with torch.cuda.device(self._devices[0]) if self._devices else nullcontext():
            self._trigger.set_result(None)


class FutureCompleter:
    """Serves all the groups of one job."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._pending: OrderedDict[int, Promise] = OrderedDict()  # By id, which is the token.
        self._tokens: deque[int] = deque()  # Taken from the core. Only the leader uses it.
        self._threads: list[threading.Thread] = []
        self._promotions = threading.Semaphore(0)
        self._followers = 0
        self._has_leader = self._closed = False
        self._interrupts, self._next_poll = 0, 0.0
        interrupts.acquire()

    def add(self, promise: Promise) -> None:
        """Fulfil the promise when its calls have ended. If no thread can start, wait for that."""
        if queued := promise.queued_call():
            return queued.then(lambda: self.add(promise))
        with self._lock:
            if self._subscribe(promise) and self._ensure_leader():
                if not self._pending:
                    self._interrupts = interrupts.count()
                self._pending[id(promise)] = promise
                return
        promise.fulfil()

    def complete_now(self, promise: Promise) -> None:
        """If its calls have ended, return with the future complete, as callers of `wait` expect."""
        with self._lock:
            if promise.running_call() or promise.queued_call():
                return
            unclaimed = self._pending.pop(id(promise), None)
        if unclaimed:
            promise.fulfil()
        elif not promise.future.done():
            with suppress(RuntimeError):
                promise.future.wait()

    def close(self) -> None:
        """End the threads, once the job's calls have ended.

        A thread that is still inside torch when the interpreter exits would abort the process.
        """
        with self._lock:
            self._closed = True
            if self._followers:
                self._promotions.release(self._followers)
            self._followers = 0
        deadline = time.monotonic() + _JOIN_S
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        interrupts.release()

    def _subscribe(self, promise: Promise) -> bool:
        """Ask the core to report the end of the next call. Return False if all have ended."""
        while call := promise.running_call():
            if self._engine.subscribe(call, id(promise)):
                return True
        return False

    def _ensure_leader(self) -> bool:
        """With the lock held, promote or start a thread if none leads. Return whether one does."""
        if self._has_leader:
            return True
        if self._followers:
            self._followers -= 1
            self._promotions.release()
        else:
            thread = threading.Thread(target=self._serve, name="allsum futures", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # The system has no room for one, or Python is exiting.
                return False
            self._threads.append(thread)
        self._has_leader = True
        return True

    def _serve(self) -> None:
        while True:
            if promise := self._lead():
                promise.fulfil()
            del promise  # An idle thread must not keep tensors alive.
            with self._lock:
                if self._pending and not self._has_leader:  # No successor could be started.
                    self._has_leader = True
                    continue
                if self._closed:
                    return
                self._followers += 1
            self._promotions.acquire()

    def _lead(self) -> Promise | None:
        """Return a promise whose calls have ended, or None once none is pending."""
        while True:
            with self._lock:
                ended = self._take_ended()
                if ended or not self._pending:
                    self._has_leader = False
                    if self._pending:
                        self._ensure_leader()
                    return ended
            if time.monotonic() >= self._next_poll:
                self._poll()
            self._tokens.extend(self._engine.take_completions(_POLL_S))

    def _take_ended(self) -> Promise | None:
        while self._tokens:
            promise = self._pending.get(self._tokens.popleft())
            if promise and not self._subscribe(promise):
                return self._pending.pop(id(promise))
        return None

    def _poll(self) -> None:
        """Do what a thread that waited in the core would: abort on Ctrl-C, and log warnings."""
        self._next_poll = time.monotonic() + _POLL_S
        with self._lock:
            before, self._interrupts = self._interrupts, interrupts.count()
            interrupted = self._interrupts != before
            promises = islice(self._pending.values(), None if interrupted else _POLLED_PROMISES)
            running = [(each.group, call) for each in promises if (call := each.running_call())]
        for group, call in running:
            if interrupted:
                group.abort("it was interrupted")
            call.await_end(0.0)
