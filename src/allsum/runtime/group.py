"""A set of ranks that make calls together: the core's group, and how it plans."""

import hashlib
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from allsum import _core
from allsum.errors import Error
from allsum.runtime.fault_messages import FaultMessages
from allsum.runtime.job import Job
from allsum.runtime.programs.check_schedule import encode_pattern
from allsum.runtime.routing.table import RoutingTable

if TYPE_CHECKING:  # A group on one machine plans nothing, and starts sooner without the planner.
    from allsum.runtime.programs.lowering import Lowering
    from allsum.runtime.programs.selection import Programs

_log = logging.getLogger("allsum")


def make_id(*parts: object) -> int:
    """Return a name, never zero, that ranks agree on without talking."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) | 1


@dataclass(frozen=True, slots=True)
class Epoch:
    """What a group inherits from the one whose recovery made it."""

    id: int
    round: int = 0
    calls: int = 0


class _Hooks:
    """What the core calls back. The garbage collector cannot see the core's reference to it."""

    def __init__(
        self,
        job: Job,
        routing: RoutingTable,
        members: Sequence[int],
        name: str,
        messages: FaultMessages,
    ) -> None:
        self._routing, self._members, self._name = routing, members, name
        self._settings, self._saved = job.settings, job.plan
        self._member, self._messages = members.index(job.rank), messages

    @cached_property
    def _programs(self) -> "Programs":
        from allsum.runtime.programs.selection import Programs

        return Programs(
            self._routing,
            self._members,
            self._name,
            algorithm=self._settings.algorithm,
            saved=self._saved,
            reproducible=self._settings.reproducible,
        )

    @property
    def lowering(self) -> "Lowering":
        return self._programs.lowering

    def plan(self, group: _core.Group, collective: str, peer: int, key: int) -> None:
        from allsum import planning
        from allsum.runtime.programs.selection import Request

        if collective == "send":
            routes = planning.plan_send(self.lowering.network, self._member, peer)
            return group.hand_out(self._member, key, self.lowering.message_program(routes))

        def plan_and_hand_out() -> None:
            try:
                programs = self._programs.for_request(Request.read(collective, key))
                # Our own comes last: with it, we might finish and leave.
                for member, program in reversed(list(enumerate(programs))):
                    group.hand_out(member, key, program)
            except Exception as error:
                _log.debug("planning failed", exc_info=True)
                group.abort(f"it could not plan {collective}: {error}"[:500])

        # Planning may take seconds, in which the caller must still hear of faults and Ctrl-C.
        # Not a daemon: the solver must not be running while the interpreter is taken apart.
        try:
            threading.Thread(target=plan_and_hand_out, name="allsum planner", daemon=False).start()
        except RuntimeError:  # At exit, no thread can start.
            plan_and_hand_out()

    def error(self, fault: _core.Fault) -> Error:
        return self._messages.error(fault)

    def warn(self, fault: _core.Fault) -> None:
        _log.warning("%s", self._messages.warning(fault))


class Group:
    """`members` are ranks of the job, in the group's order. Making one sends no request."""

    def __init__(
        self,
        job: Job,
        routing: RoutingTable,
        members: Sequence[int],
        *,
        id: int,
        name: str,
        timeout: float,
        epoch: Epoch | None = None,
    ) -> None:
        self.job, self.routing, self.members = job, routing, tuple(members)
        self.id, self.name, self.epoch = id, name, epoch or Epoch(id)
        names = job.paths.network.names
        self.messages = FaultMessages(
            name, job.rank, self.members, [names[host] for host in job.paths.host_of]
        )
        self.hooks = _Hooks(job, routing, self.members, name, self.messages)
        pattern = encode_pattern(routing, self.members, job.rank)
        needed = sorted(routing.ranks if pattern and routing.can_relay else self.members)
        self.native = _core.Group(
            job.engine, id, self.members, needed, routing.lost, pattern, self.hooks, timeout
        )
        self._children: Counter[tuple[tuple[int, ...], str | None]] = Counter()
        self._lock = threading.Lock()
        self._ancestors: list[weakref.WeakSet[Group]] = []
        self._descendants: weakref.WeakSet[Group] = weakref.WeakSet()

    @property
    def has_subgroups(self) -> bool:
        """Whether a group that was made from this one is still there."""
        return bool(self._descendants)

    def child(
        self,
        ranks: Sequence[int],
        name: str | None = None,
        routing: RoutingTable | None = None,
        *,
        key: str | None = None,
    ) -> "Group":
        """Return a group of these members.

        The nth group with the same members and `key` is the same one on each of them.
        """
        members = tuple(self.members[rank] for rank in ranks)
        with self._lock:
            self._children[members, key] += 1
            id = make_id(self.id, members, key, self._children[members, key])
        name = name or f"{self.name}/{id % 0x10000:04x}"
        routing = routing or self.routing
        child = Group(self.job, routing, members, id=id, name=name, timeout=self.native.timeout)
        child.messages.advice = self.messages.advice
        child._ancestors = [*self._ancestors, self._descendants]
        for descendants in child._ancestors:
            descendants.add(child)
        return child

    def abort_family(self, reason: str) -> None:
        """Abort this group and all that were made from it."""
        for group in (self, *self._descendants):
            group.native.abort(reason)
