"""Answers the core's requests for programs, and owns the threads that plan them."""

import atexit
import logging
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from allsum import _core
from allsum._core.programs import ProgramKey
from allsum.cancellation import cancelled_by
from allsum.network import Network
from allsum.runtime.routing.table import RoutingTable
from allsum.runtime.shutdown import crashed
from allsum.settings import EnvSettings

if TYPE_CHECKING:  # A group on one machine plans nothing, and starts sooner without the planner.
    from allsum.plans import Plan
    from allsum.runtime.programs.selection import ProgramSelector

_log = logging.getLogger("allsum")

# Each planner thread is listed from before it starts until it has ended.
_threads: WeakKeyDictionary[threading.Thread, "ProgramProvider"] = WeakKeyDictionary()
_threads_lock = threading.RLock()  # Reentrant, since a signal handler may close a group.
_exiting = threading.Event()


class ProgramProvider:
    """Plans for one group, in which this rank is `member`."""

    def __init__(
        self,
        routing: RoutingTable,
        members: Sequence[int],
        member: int,
        name: str,
        settings: EnvSettings,
        saved: "Plan | None",
    ) -> None:
        self._member, self._arguments = member, (routing, members, name, settings, saved)
        self._cancelled = threading.Event()

    @property
    def network(self) -> Network:
        """The network that the group plans on."""
        return self._selector.network

    def request(self, group: _core.Group, key: int) -> None:
        """Hand out the programs for `key`: a message's now, and a collective's once planned."""
        wanted, selector = ProgramKey(key), self._selector  # Imports happen on this thread.
        if wanted.collective == "send":
            program = selector.for_message(self._member, wanted.root)
            return group.hand_out(self._member, key, program)
        # Planning may take seconds, in which the caller must still notice faults and Ctrl-C.
        if not self._start_thread(group, key):
            self._plan(group, key)

    def cancel(self, *, wait: bool = True) -> None:
        """Stop planning for good. If `wait`, return once its planner threads have ended."""
        self._cancelled.set()
        for thread, provider in _planning():
            if wait and provider is self and thread is not threading.current_thread():
                thread.join()

    @cached_property
    def _selector(self) -> "ProgramSelector":
        from allsum.runtime.programs.selection import ProgramSelector

        return ProgramSelector(*self._arguments)

    def _start_thread(self, group: _core.Group, key: int) -> bool:
        # A daemon, since other threads are joined before any exit handler could cancel them.
        thread = threading.Thread(
            target=self._plan, args=(group, key), name="allsum planner", daemon=True
        )
        with _threads_lock:
            if _exiting.is_set():
                return False
            _threads[thread] = self
            try:
                thread.start()
            except RuntimeError:  # The interpreter is exiting, or the process is out of threads.
                return False
        return True

    def _plan(self, group: _core.Group, key: int) -> None:
        wanted = ProgramKey(key)
        try:
            with cancelled_by(self._cancelled):
                programs = self._selector.for_collective(wanted)
                # Our own comes last, since with it this rank might finish and leave.
                for member, program in reversed(list(enumerate(programs))):
                    group.hand_out(member, key, program)
        except Exception as error:
            _log.debug("planning failed", exc_info=True)
            exhausted = isinstance(error, MemoryError | OSError)  # The core names the resource.
            group.abort(error if exhausted else f"it could not plan {wanted.collective}: {error}")


def _planning() -> list[tuple[threading.Thread, ProgramProvider]]:
    with _threads_lock:
        return [(thread, provider) for thread, provider in _threads.items() if thread.is_alive()]


@atexit.register
def _end_threads() -> None:
    """Finish planning, which peers may need, or cancel it after a crash or Ctrl-C.

    The solver would abort the process if it ran while the interpreter is finalised.
    """
    _exiting.set()
    try:
        for thread, _ in [] if crashed() else _planning():
            thread.join()
    finally:
        for _, provider in _planning():
            provider.cancel()
