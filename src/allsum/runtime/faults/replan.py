"""`comm.replan()`: runs start-up again, with the running job in place of the bootstrap."""

import asyncio
from dataclasses import replace
from typing import Any

from allsum import errors
from allsum.runtime import system
from allsum.runtime.agreement import recv_json, send_json
from allsum.runtime.bootstrap import startup
from allsum.runtime.bootstrap.event_loop import run_to_end
from allsum.runtime.calls import Call
from allsum.runtime.group import Epoch, Group, make_id
from allsum.runtime.job import Connections, JobState
from allsum.runtime.log import log_links
from allsum.runtime.transport.out_of_band import Decide, OutOfBand

# A rank that is stuck between rounds gives those who wait for it this long to name the culprit.
_GRACE_S = 2.0


def replan(old: Group) -> Group:
    """Return the group of the same members on new connections. If that fails, `old` fails too."""
    old.native.run(Call("barrier", label="replan", internal=True))
    if len(old.routing.ranks_on) == 1 and not old.job.network_given:
        return old
    oob = _GroupOutOfBand(old)
    with system.naming_exhaustion(oob.rank):
        try:
            connections, in_use = run_to_end(oob.reconnect())
            job = JobState(connections, old.job.settings, old.job.plan)
        except BaseException as error:
            _abort(old, error)
            raise
    job.original_ranks = [old.job.original_ranks[rank] for rank in old.members]
    log_links(job)
    epoch = Epoch(make_id(), calls=old.epoch.calls + old.native.completed())
    members, timeout = range(len(old.members)), old.native.timeout
    group = Group(
        job, job.routing, members, id=make_id(), name=old.name, timeout=timeout, epoch=epoch
    )
    old.job.retire(job, in_use=in_use)
    return group


def _abort(group: Group, error: BaseException) -> None:
    cause = f"it could not measure the network: {str(error) or type(error).__name__}"
    group.native.abort(error if system.exhaustion_error(error, group.job.rank) else cause)


class _GroupOutOfBand(OutOfBand):
    """Its rounds are messages on a group of its own, so that no receive of the user's takes one."""

    def __init__(self, world: Group) -> None:
        self._job, self._has_subgroups = world.job, world.has_subgroups
        self.rank, self.size = world.members.index(world.job.rank), len(world.members)
        self.address, self.round_trip_s = world.job.address, world.job.link_monitor.round_trip_s
        self._group = world.child(range(self.size), "replan")
        self._native = self._group.native

    async def reconnect(self) -> tuple[Connections, bool]:
        """Return the new connections, and whether any rank still needs the old."""
        settings = replace(self._job.settings, measure_afresh=True)
        self._deadline = asyncio.timeout(None)
        try:
            async with self._deadline:
                in_use = any(await self.gather(self._has_subgroups))
                connections = await startup.connect_ranks(self, None, settings)
            await asyncio.get_running_loop().shutdown_default_executor()
            return connections, in_use
        except BaseException as error:
            fault = self._native.fault()
            self.fail(error)
            stuck = isinstance(error, TimeoutError) and self._deadline.expired()
            if fault and (stuck or isinstance(error, errors.PeerError)):
                raise self._native.error(fault) from None
            if not stuck:
                raise
            late = f"replan timed out after {self._native.timeout:g} s: rank {self.rank} is stuck"
            raise errors.TimeoutError(f"{late} on one of its links", [self.rank]) from None
        finally:
            self._job.engine.settle(self._native, self._native.timeout)
            self._group.close()

    async def gather_scatter(self, item: Any, decide: Decide, *, last: bool = False) -> Any:
        self._deadline.reschedule(None)  # A message's own time-out says who is late.
        answer = await asyncio.to_thread(self._exchange, item, decide)
        now = asyncio.get_running_loop().time()
        self._deadline.reschedule(now + self._native.timeout + _GRACE_S)
        return answer

    def fail(self, error: BaseException) -> None:
        _abort(self._group, error)

    def _exchange(self, item: Any, decide: Decide) -> Any:
        if self.rank:
            send_json(self._group, item, 0)
            return recv_json(self._group, 0)
        answers = decide([item, *(recv_json(self._group, rank) for rank in range(1, self.size))])
        for rank in range(1, self.size):
            send_json(self._group, answers[rank], rank)
        return answers[0]
