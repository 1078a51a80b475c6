"""Turns calls on tensors into calls of the core."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from _allsum_torch import NAME
from allsum import errors
from allsum.runtime.calls import Call
from allsum.runtime.communicator import Communicator, group_of
from allsum.torch import compat
from allsum.torch.call_queue import AnyCall, CallQueue
from allsum.torch.errors import translate, translated_errors
from allsum.torch.futures import FutureCompleter, Promise
from allsum.torch.pipeline import run_segments
from allsum.torch.profiler import ProfilerEvent
from allsum.torch.staging import Staging, StagingMemory
from allsum.torch.tensors import DTYPE_NAMES, Operand, TensorCall, locate
from allsum.torch.work import CompletedWork, Epilogue, Work

_UNWINDING_WAIT_S = 3.0


class Submitter:
    """Submits one process group's calls. The groups of one job share a `completer`."""

    def __init__(self, comm: Communicator, completer: FutureCompleter | None = None) -> None:
        self.comm, self._closed = comm, False
        self.backend_name = NAME  # What the group answers to.
        self._bind(completer)
        self._batch: list[Work] | None = None
        # The collectives whose epilogues have not run, oldest first. They end in that order.
        self._epilogues: OrderedDict[Epilogue, Sequence[AnyCall]] = OrderedDict()
        self._lock = threading.Lock()
        # Collectives on a GPU's tensors wait here for their turn, and so do all that follow them.
        self._queue, self._memory = CallQueue(), StagingMemory(comm.size)

    def child(self, ranks: Sequence[int], name: str) -> "Submitter":
        """Return the submitter of a subgroup, which uses the same connections."""
        # torch's name also counts groups of other ranks, so it is no part of the identity.
        group = group_of(self.comm).child(ranks, name, key="")
        return Submitter(Communicator(group, owns_job=False), self._completer)

    def replan(self) -> None:
        """Measure the network again, and make later calls on the new connections."""
        self._queue.drain()
        old = group_of(self.comm)
        with translated_errors():
            self.comm.replan()
        new = group_of(self.comm)
        new.messages.advice = old.messages.advice
        self._bind(self._completer if new.job.engine is self._engine else None)

    def call(
        self,
        collective: str,
        source: Operand,
        target: Operand,
        outputs: list[Tensor],
        opts: Any,
        op: str = "sum",
        root: int = 0,
        shape: tuple[int, ...] | None = None,
        uneven: bool = False,
        peer: int | None = None,
        tag: int = 0,
    ) -> Work:
        """Like `submit` for one call, but faster if each side is at most one plain CPU tensor."""
        is_plain = not (self._epilogues or self._queue.busy or compat.is_observed())
        found = _locate_both(source, target) if is_plain else None
        if found is None:
            fields = dict(op=op, root=root, shape=shape, uneven=uneven, peer=peer, tag=tag)  # noqa: C408
            return self.submit([TensorCall(collective, source, target, fields)], outputs, opts)
        read, written, dtype = found
        try:
            call = Call(
                collective,
                read,
                written,
                dtype=dtype,
                op=op,
                root=root,
                peer=peer,
                tag=tag,
                shape=shape,
                uneven=uneven,
                timeout=opts.timeout.total_seconds(),
            )
            if compat.is_async(opts):
                return self._work([self._native.start(call)], outputs, None)
            self._native.run(call)
        except errors.Error as error:
            raise translate(error) from error.__context__
        return self._completed

    def submit(
        self,
        calls: Sequence[TensorCall],
        outputs: list[Tensor],
        opts: Any,
        then: Callable[[], None] | None = None,
    ) -> Work:
        """Make the calls in order, and run `then` after them. It blocks unless `opts.asyncOp`."""
        if not calls or compat.is_dry_run(tensor for call in calls for tensor in call.tensors()):
            return self._work([], outputs, None)
        try:
            if compat.is_profiling():
                return self._submit_profiled(calls, outputs, opts, then)
            return self._submit(calls, outputs, opts, then)
        except errors.Error as error:
            raise translate(error) from error.__context__

    def begin_batch(self) -> None:
        """Collect the works of the calls that follow."""
        self._batch = []

    def end_batch(self) -> Work:
        """Return one work for all that were collected."""
        works, self._batch = self._batch or [], None
        calls = [call for work in works for call in work.calls]
        outputs = [tensor for work in works for tensor in work.outputs]
        return self._work(calls, outputs, Epilogue(*(work.finish for work in works)))

    def close(self) -> None:
        """Finish pending calls, and leave the group. Raise if any was given up."""
        if self._closed or self._engine.inherited:
            return
        self._closed = True
        finished = self._finish_queued_calls()
        with translated_errors():
            try:
                self.comm.close()
            except errors.TimeoutError as error:
                if error.__context__:  # This rank may be crashing, and torch closes no more groups.
                    group_of(self.comm).job.close(finish=False)
                raise
        self._run_epilogues()
        if not finished:
            raise translate(errors.PeerError("the group is closed, but a pending call has failed"))

    def _finish_queued_calls(self) -> bool:
        """Return whether they ended well. A rank that may be crashing waits only briefly."""
        if not self._queue.busy:
            return True
        unwinding = isinstance(sys.exception(), Exception | KeyboardInterrupt)
        if not self._queue.drain(_UNWINDING_WAIT_S if unwinding else None):
            self._native.abort("it closed the group while handling an exception")
            self._queue.drain()
        return not self._native.fault()

    def _bind(self, completer: FutureCompleter | None) -> None:
        group = group_of(self.comm)
        self._native, self._engine = group.native, group.job.engine
        if completer is None:
            completer = FutureCompleter(self._engine)
            group.job.after_close.append(completer.close)
        self._completer = completer
        self._completed = CompletedWork(self._native, completer, (), [])

    def _submit_profiled(
        self,
        calls: Sequence[TensorCall],
        outputs: list[Tensor],
        opts: Any,
        then: Callable[[], None] | None,
    ) -> Work:
        event = ProfilerEvent(self.backend_name, calls, outputs)
        try:
            work = self._submit(calls, outputs, opts, then)
        except BaseException:
            event.end()
            raise
        # Whichever comes first ends it: the completer, or a waiter, who may then stop the profiler.
        self._completer.add(Promise(self._native, work.calls, [], event.end))
        if work.calls:
            work.add_step(event.end)
        return work

    def _submit(
        self,
        calls: Sequence[TensorCall],
        outputs: list[Tensor],
        opts: Any,
        then: Callable[[], None] | None,
    ) -> Work:
        staging = Staging(calls, opts.timeout.total_seconds(), self._memory)
        blocking, steps = not compat.is_async(opts), [then] if then else []
        pending: list[AnyCall] = []
        if not staging.is_message and (staging.devices or self._queue.busy):
            job = partial(run_segments, self._native, staging, blocking=blocking)
            if blocking:
                self._queue.run(job)
            else:
                pending.append(self._queue.start(job))
        else:
            staging.copy([copy for segment in staging.segments for copy in segment.before])
            if after := [copy for segment in staging.segments for copy in segment.after]:
                steps.insert(0, partial(staging.copy, after))
            for segment in staging.segments:
                if blocking:
                    self._native.run(segment.call)
                else:
                    pending.append(self._native.start(segment.call))
        if blocking:
            self._run_epilogues()
            for step in steps:
                step()
            return self._completed
        if not steps:
            is_barrier = calls[0].collective == "barrier"
            return self._work(
                pending, outputs, Epilogue(self._run_epilogues) if is_barrier else None
            )
        self._run_epilogues()
        if calls[0].collective == "recv":  # It may end at any time, and only `wait` tells when.
            return self._work(pending, outputs, Epilogue(*steps))
        epilogue: Epilogue = Epilogue(*steps, lambda: self._forget(epilogue))
        with self._lock:
            self._epilogues[epilogue] = pending
        return self._work(pending, outputs, epilogue)

    def _run_epilogues(self) -> None:
        """Deliver the results of calls that have ended: a barrier may take the place of `wait`."""
        while True:
            with self._lock:
                epilogue, calls = next(iter(self._epilogues.items()), (None, ()))
            if epilogue is None or not all(call.done() for call in calls):
                return
            if any(call.failed() for call in calls):
                self._forget(epilogue)
            else:
                epilogue()

    def _forget(self, epilogue: Epilogue) -> None:
        with self._lock:
            self._epilogues.pop(epilogue, None)

    def _work(self, calls: list[AnyCall], outputs: list[Tensor], epilogue: Epilogue | None) -> Work:
        work = Work(self._native, self._completer, calls, outputs, epilogue)
        if self._batch is not None:
            self._batch.append(work)
        return work


def _locate_both(source: Operand, target: Operand) -> tuple[Any, Any, str] | None:
    """Return the two buffers and their dtype, unless they need staging or more checks."""
    first: Any = target if source is None else source
    if first is None:
        return None, None, "bytes"
    if type(first) is list or not (read := locate(first)):
        return None
    dtype = first.dtype
    if target is first or target is None:
        return read, read, DTYPE_NAMES[dtype]
    if isinstance(target, list) or target.dtype is not dtype or not (written := locate(target)):
        return None
    return read, written, DTYPE_NAMES[dtype]
