"""The handle that an asynchronous call returns."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allsum import _core, errors
from allsum.torch import compat
from allsum.torch.call_queue import AnyCall
from allsum.torch.errors import TimeoutError, translate
from allsum.torch.futures import FutureCompleter, Promise

# A short call on one machine ends within this time plus that of its bytes, and then its future
# needs no other thread. For a longer one, the switch of threads costs little beside the call.
_BRIEF_WAIT_S, _BRIEF_WAIT_BYTES_PER_S, _SHORT_CALL_BYTES = 100e-6, 4e9, 2 << 20


class Epilogue:
    """What remains to do after a call, such as copying to a GPU. It runs once, on any thread."""

    def __init__(self, *steps: Callable[[], object]) -> None:
        self._steps, self._lock = list(steps), threading.Lock()

    def __call__(self) -> None:
        with self._lock:
            while self._steps:
                self._steps[0]()  # One that raises stays, to raise for every waiter.
                del self._steps[0]


class Work(dist.Work):  # type: ignore[misc]
    """The core's calls for one torch call. `outputs` is the value of its future."""

    _future: Future | None = None
    _promise: Promise | None = None
    _step: Callable[[], object] | None = None

    def __init__(
        self,
        group: _core.Group,
        completer: FutureCompleter,
        calls: Sequence[AnyCall],
        outputs: list[Tensor],
        epilogue: Epilogue | None = None,
    ) -> None:
        super().__init__()
        self._group, self._completer = group, completer
        self.calls, self.outputs, self._epilogue = calls, outputs, epilogue

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Do the work on this thread. Past a `timeout` it raises, and the call goes on."""
        try:
            self.finish(
                timeout.total_seconds() if isinstance(timeout, timedelta) else timeout or 0.0
            )
        finally:
            if self._promise:
                self._completer.complete_now(self._promise)
        return True

    def finish(self, timeout_s: float = 0.0) -> None:
        """Wait until the outputs are ready, leaving the future alone."""
        deadline = time.monotonic() + timeout_s if timeout_s > 0 else None
        try:
            for call in self.calls:
                if not call.wait(deadline and max(deadline - time.monotonic(), 0.0)):
                    raise TimeoutError(
                        f"wait() ended. Timed out after {timeout_s:g} s, but the call goes on"
                    )
        except errors.Error as error:
            raise translate(error) from error.__context__
        finally:
            if self._step and all(call.done() for call in self.calls):
                self._step()
        if self._epilogue:
            self._epilogue()

    def add_step(self, step: Callable[[], object]) -> None:
        """Have each waiter run `step` once the calls have ended, well or not."""
        self._step = step

    def is_completed(self) -> bool:
        """Return whether the call has ended, well or not. If well, the outputs are ready."""
        if not all(call.done() for call in self.calls):
            return False
        if not any(call.failed() for call in self.calls):
            with suppress(errors.Error):
                self.finish()
        elif self._step:
            self._step()
        return True

    def is_success(self) -> bool:
        """Return whether the call has not failed so far."""
        return self.exception() is None

    def exception(self) -> BaseException | None:
        """Return what `wait` would raise, if the call has failed."""
        for call in self.calls:
            if error := call.error():
                return translate(error) if isinstance(error, errors.Error) else error
        return None

    def result(self) -> list[Tensor]:
        """Wait, and return the output tensors."""
        self.wait()
        return self.outputs

    def get_future(self) -> Future:
        """Return a future of the output tensors."""
        if self._future is not None:
            return self._future
        if compat.is_called_by_power_sgd():
            self.finish()
        outputs = self.outputs
        plain = len(self.calls) == len(outputs) == 1 and not self._epilogue and outputs[0].is_cpu
        if self._wait_briefly(outputs[0].nbytes if plain else 0) and plain:
            future = Future()
            future.set_result(outputs)
        else:
            # The promise gets a copy of this work: a reference cycle would keep the tensors alive.
            copy = Work(self._group, self._completer, self.calls, outputs, self._epilogue)
            promise = Promise(self._group, self.calls, outputs, copy.result)
            self._completer.add(promise)
            self._promise, future = promise, promise.future
        self._future = future
        return future

    def _wait_briefly(self, size_bytes: int) -> bool:
        """Work on the last call for a moment. Return whether it has ended well."""
        seconds = size_bytes / _BRIEF_WAIT_BYTES_PER_S if size_bytes <= _SHORT_CALL_BYTES else 0.0
        try:
            return not self.calls or self.calls[-1].wait(_BRIEF_WAIT_S + seconds)
        except errors.Error:
            return False

    def _source_rank(self) -> int:
        """Return the group's rank that a finished receive heard from."""
        return self.calls[0].peer if self.calls else 0  # A dry run has no call.

    source_rank = _source_rank


class CompletedWork(Work):
    """What a blocking call returns. torch's C++ callers would crash on None."""

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        return True
