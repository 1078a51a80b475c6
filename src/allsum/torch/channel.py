"""Runs torch's calls on a communicator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler

from allsum import _core, errors
from allsum.runtime.codes import BARRIER, BROADCAST
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.shutdown import crashed
from allsum.torch import compat
from allsum.torch.completer import Completer
from allsum.torch.errors import InputError, translate
from allsum.torch.staging import Staging
from allsum.torch.tensors import TYPES, Side, locate
from allsum.torch.work import Done, Epilogue, Work


class Request(NamedTuple):
    """One call of the core. Ranks must agree on its `label`, which errors show."""

    collective: int
    source: Side
    target: Side
    op: int = 0
    root: int = 0
    tag: int = 0
    flags: int = 0
    label: str = ""


class Channel:
    """One group's communicator. The channel of a job's first group owns the job."""

    def __init__(
        self,
        comm: Communicator,
        admit: Callable[[torch.device], None],
        completer: Completer | None = None,
    ) -> None:
        self.comm, self.admit = comm, admit
        self._native, self._engine = group_of(comm).native, group_of(comm).job.engine
        self._owns_job, self._closed = completer is None, False
        self._completer = completer or Completer(self._engine)
        self._done = Done(self._native, self._completer)
        self._batch: list[Work] | None = None
        self._owed: dict[Epilogue, Sequence[_core.Call]] = {}

    def child(self, ranks: Sequence[int], name: str) -> "Channel":
        """Return the channel of a subgroup, on the same connections."""
        return Channel(self.comm.subgroup(ranks, name), self.admit, self._completer)

    def call(
        self,
        collective: int,
        source: Side,
        target: Side,
        outputs: list[Tensor],
        opts: Any,
        op: int = 0,
        root: int = 0,
        tag: int = 0,
        flags: int = 0,
    ) -> Work:
        """`submit` one request, by a short cut where each side is at most one plain tensor."""
        plain = not (profiler._is_profiler_enabled or self._owed or compat.count_dispatch_modes())
        found = _locate_both(source, target) if plain else None
        if found is None:
            request = Request(collective, source, target, op, root, tag, flags)
            return self.submit([request], outputs, opts)
        read, written, (code, name) = found
        timeout_s = opts.timeout.total_seconds()
        arguments = collective, code, op, root, read, written, name, tag, flags, timeout_s
        try:
            if getattr(opts, "asyncOp", True):
                return self._work([self._native.start(*arguments)], outputs, None)
            self._native.run(*arguments)
        except errors.Error as error:
            raise translate(error) from None
        return self._done

    def submit(
        self,
        requests: Sequence[Request],
        outputs: list[Tensor],
        opts: Any,
        then: Callable[[], None] | None = None,
    ) -> Work:
        """Make the calls in order, and run `then` after them. Only `opts` can make this block."""
        if compat.is_dry_run(tensor for request in requests for tensor in _tensors(request)):
            return self._work([], outputs, None)
        try:
            if requests and profiler._is_profiler_enabled:
                with profiler.record_function(f"allsum:{_core.COLLECTIVES[requests[0][0]]}"):
                    return self._submit(requests, outputs, opts, then)
            return self._submit(requests, outputs, opts, then)
        except errors.Error as error:
            raise translate(error) from None

    def begin_batch(self) -> None:
        """Collect the works of the calls that follow."""
        self._batch = []

    def end_batch(self) -> Work:
        """Return one work for all that were collected."""
        works, self._batch = self._batch or [], None
        calls = [call for work in works for call in work.calls]
        outputs = [tensor for work in works for tensor in work.outputs]
        epilogue = Epilogue(*(work.conclude for work in works))
        return Work(self._native, self._completer, calls, outputs, epilogue)

    def close(self, *, finish: bool = True) -> None:
        """Finish pending calls if `finish`, and leave. A forked child leaves all as it is."""
        if self._closed or self._engine.inherited:
            return
        self._closed = True
        try:
            self.comm._close(finish=finish)
            if finish:
                self._catch_up()
        finally:
            if self._owns_job:
                self._completer.close()

    def abandon(self) -> None:
        """Close a group that was never destroyed. After a crash, wait for no call."""
        self.close(finish=not crashed())

    def _submit(
        self,
        requests: Sequence[Request],
        outputs: list[Tensor],
        opts: Any,
        then: Callable[[], None] | None,
    ) -> Work:
        staging = Staging(self.admit)
        timeout_s = opts.timeout.total_seconds()  # Unless it is positive, the group's holds.
        prepared = [_prepare(request, staging, timeout_s) for request in requests]
        staging.await_inputs()
        steps = [staging.copy_back] if staging.has_outputs else []
        if then:
            steps.append(then)
        if not getattr(opts, "asyncOp", True):
            for arguments in prepared:
                self._native.run(*arguments)
            self._catch_up()
            for step in steps:
                step()
            return self._done
        calls = [self._native.start(*arguments) for arguments in prepared]
        if not steps:
            is_barrier = any(request.collective == BARRIER for request in requests)
            return self._work(calls, outputs, Epilogue(self._catch_up) if is_barrier else None)
        self._catch_up()
        epilogue: Epilogue = Epilogue(*steps, lambda: self._owed.pop(epilogue, None))
        self._owed[epilogue] = calls
        return self._work(calls, outputs, epilogue)

    def _catch_up(self) -> None:
        """Deliver the results of calls that have ended. A barrier may stand in for their `wait`."""
        for epilogue, calls in self._owed.copy().items():
            if not all(call.done() for call in calls):
                continue
            if any(call.error() for call in calls):
                self._owed.pop(epilogue, None)
            else:
                epilogue()

    def _work(
        self, calls: list[_core.Call], outputs: list[Tensor], epilogue: Epilogue | None
    ) -> Work:
        work = Work(self._native, self._completer, calls, outputs, epilogue)
        if self._batch is not None:
            self._batch.append(work)
        return work


def _locate_both(source: Side, target: Side) -> tuple[Any, Any, tuple[int, str]] | None:
    """Return the two buffers and their type, unless they need staging or a closer look."""
    if type(source) is list or type(target) is list:
        return None
    first: Any = target if source is None else source
    if first is None:
        return None, None, TYPES[torch.uint8]
    second: Any = first if target is None else target
    read = written = locate(first)
    if second is not first:
        written = locate(second) if second.dtype is first.dtype else None
    return (read, written, TYPES[first.dtype]) if read and written else None


def _prepare(request: Request, staging: Staging, timeout_s: float) -> tuple[Any, ...]:
    """Return the arguments of the core's `run` and `start`."""
    collective, source, target, op, root, tag, flags, label = request
    code, name = TYPES[_common_dtype(request)]
    if source is target:  # A broadcast's root only reads.
        read = written = staging.place(source, read=True, written=collective != BROADCAST)
    else:
        read = staging.place(source, read=True, written=False)
        written = staging.place(target, read=False, written=True)
    return collective, code, op, root, read, written, label or name, tag, flags, timeout_s


def _tensors(request: Request) -> list[Tensor]:
    sides = (side for side in (request.source, request.target) if side is not None)
    return [part for side in sides for part in (side if isinstance(side, list) else [side])]


def _common_dtype(request: Request) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in _tensors(request)}
    if len(dtypes) > 1:
        raise InputError(
            f"{_core.COLLECTIVES[request.collective]}: the tensors must have one dtype, "
            f"not {' and '.join(sorted(map(str, dtypes)))}"
        )
    return dtypes.pop() if dtypes else torch.uint8
