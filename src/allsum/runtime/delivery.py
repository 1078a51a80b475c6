"""Waiting, when a group closes, until what this rank has sent has reached its peers."""

import sys
import time
from collections.abc import Sequence
from typing import Protocol

from allsum import _core, errors
from allsum.runtime.fault_messages import FaultMessages
from allsum.runtime.routing.table import RoutingTable

# An earlier wait may have used up the time-out, and an acknowledgement still takes a moment.
_LEAST_WAIT_S = 2.0
# A rank that closes in a `finally` or `except` may be crashing. Its peers may then be waiting for a
# call that it will never make, and so never match those that are pending.
_UNWINDING_WAIT_S = 3.0


class OpenGroup(Protocol):
    """What closing needs of a `Group`."""

    name: str
    members: tuple[int, ...]
    routing: RoutingTable
    native: _core.Group
    messages: FaultMessages

    def close(self) -> None: ...


class Delivery:
    """The waits of one `close()`. They share the group's time-out, and raise if data is at risk."""

    def __init__(self, engine: _core.Engine, group: OpenGroup, *, whole_job: bool = True) -> None:
        self._engine, self._group, self._timeout = engine, group, group.native.timeout
        self._whole_job = whole_job
        self._deadline = time.monotonic() + self._timeout
        self._errors_told = engine.errors_told()
        routing = group.routing
        self._peers: Sequence[int] = sorted(routing.ranks if routing.can_relay else group.members)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def finish_calls(self, *, may_be_crashing: bool = True) -> None:
        """Wait for pending collectives and sends, and then for the messages to be acknowledged."""
        seconds, remedy = self._timeout, "Check that the other ranks make the matching call"
        handled = sys.exception()
        if may_be_crashing and isinstance(handled, Exception | KeyboardInterrupt):
            seconds = min(seconds, _UNWINDING_WAIT_S)
            remedy = (
                f"The wait is short while {type(handled).__name__} is being handled. To finish the "
                "call, wait() for it first, or close after the try statement"
            )
        if not self._engine.settle(None if self._whole_job else self._group.native, seconds):
            raise self._timed_out(seconds, f"a collective or a send was still pending. {remedy}")
        self.await_acknowledgement(all_bytes=False)
        if not self._whole_job:  # A job raises last of all, since others may need it as a relay.
            self._raise_loss()

    def await_acknowledgement(self, *, all_bytes: bool) -> None:
        """Wait until the peers have the messages sent, or with `all_bytes` everything."""
        seconds = max(self.seconds_left, min(self._timeout, _LEAST_WAIT_S))
        if late := self._engine.await_delivery(self._peers, seconds, all_bytes=all_bytes):
            raise self._unacknowledged(self._timeout, late)

    def await_receipts(self) -> None:
        """Wait until relayed messages are confirmed, and relay while other ranks do the same.

        The wait is short: by now the time-out has passed, or a fault may have cut the way back.
        """
        seconds = min(self._timeout, _LEAST_WAIT_S)
        stay_until = min(time.monotonic() + seconds, self._deadline)
        late = self._engine.await_receipts(self._peers, seconds)
        self._relay_until(stay_until)
        self._raise_loss()
        if not late:
            return
        if dead := [rank for rank in self._engine.health(0).dead if rank in self._peers][:1]:
            who = self._group.messages.who
            raise self._lost(f"{who(dead)} ended before {who(late)} had confirmed it", dead)
        waited = self._timeout - self.seconds_left
        raise self._unacknowledged(min(self._timeout, round(waited, 1)), late)

    def _relay_until(self, deadline: float) -> None:
        served = set(self._peers if self._group.routing.can_relay else ())
        while not served <= (health := self._engine.health(0)).gone:
            if (seconds := deadline - time.monotonic()) <= 0:
                return
            self._engine.await_health_change(health.version, seconds)

    def _raise_loss(self) -> None:
        """Raise for a fault that may have lost data, if no call has raised for it."""
        only = None if self._whole_job else self._group.native.id
        if loss := self._engine.take_loss(self._errors_told, set(self._peers), only):
            raise self._lost(self._group.messages.cause(loss), loss.ranks)

    def _lost(self, cause: str, ranks: Sequence[int]) -> errors.PeerError:
        message = f'"{self._group.name}" is closed, but the last data sent may not have arrived'
        return errors.PeerError(f"{message}: {cause}", self._group.messages.members(ranks))

    def _unacknowledged(self, seconds: float, late: Sequence[int]) -> errors.TimeoutError:
        who = self._group.messages.who(late)
        cause = f"{who} did not acknowledge the last data. It may be suspended or cut off"
        return self._timed_out(seconds, cause, late)

    def _timed_out(
        self, seconds: float, cause: str, ranks: Sequence[int] = ()
    ) -> errors.TimeoutError:
        message = f'closing "{self._group.name}" timed out after {seconds:g} s: {cause}'
        return errors.TimeoutError(message, self._group.messages.members(ranks))
