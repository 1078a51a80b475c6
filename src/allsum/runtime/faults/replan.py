"""Starts a job afresh, with the one that it replaces as its rendezvous."""

import asyncio
import json
from dataclasses import replace
from typing import Any

import numpy as np

from allsum import _core, errors
from allsum.runtime import system
from allsum.runtime.bootstrap import startup
from allsum.runtime.bootstrap.event_loop import run_to_end
from allsum.runtime.codes import BARRIER
from allsum.runtime.communicator import Communicator
from allsum.runtime.group import Epoch, Group, make_id
from allsum.runtime.job import Connections, Job
from allsum.runtime.log import tell_links
from allsum.runtime.transport.out_of_band import Decide, OutOfBand

# A rank that is stuck between rounds gives those who wait for it this long to name the culprit.
_GRACE_S = 2.0


def replan(old: Group) -> Group:
    """Return the group of the same members on new connections. If that fails, `old` fails too."""
    old.native.run(BARRIER, 0, 0, 0, None, None, "replan", flags=_core.INTERNAL)
    if len(old.routing.ranks_on) == 1 and not old.job.network_given:
        return old
    oob = _GroupCouncil(old)
    try:
        connections, in_use = run_to_end(oob.hold())
    except BaseException as error:
        cause = str(error) or type(error).__name__
        old.native.abort(f"it could not measure the network: {cause}"[:500])
        raise
    job = Job(connections, old.job.settings, old.job.plan)
    job.first_ranks = [old.job.first_ranks[rank] for rank in old.members]
    tell_links(job)
    epoch = Epoch(make_id(), calls=old.epoch.calls + old.native.completed())
    members, timeout = range(len(old.members)), old.native.timeout
    group = Group(
        job, job.routing, members, id=make_id(), name=old.name, timeout=timeout, epoch=epoch
    )
    job.retired_jobs, old.job.retired_jobs = old.job.retired_jobs, []
    if in_use:
        job.retired_jobs.append(old.job)
    else:
        old.job.close()
    return group


class _GroupCouncil(OutOfBand):
    """Its rounds are messages on a group of its own, so that no receive of the user's takes one."""

    def __init__(self, world: Group) -> None:
        self._job, self._has_subgroups = world.job, world.has_subgroups
        self._group = world.child(range(len(world.members)), "replan")
        self._comm = Communicator(self._group, owns_job=False)
        self.rank, self.size = self._comm.rank, self._comm.size

    async def hold(self) -> tuple[Connections, bool]:
        """Return the new connections, and whether any rank still needs the old."""
        settings = replace(self._job.settings, measure_afresh=True)
        self._deadline = asyncio.timeout(None)
        try:
            async with self._deadline:
                in_use = any(await self.gather(self._has_subgroups))
                return await startup.convene(self, None, settings), in_use
        except BaseException as error:
            fault = self._group.native.fault()
            exhausted = system.exhaustion_error(error, self.rank)
            self._comm.abort(str(exhausted or "it could not measure the network"))
            if exhausted:
                raise exhausted from error
            if not (isinstance(error, TimeoutError) and self._deadline.expired()):
                raise
            if fault:
                raise self._group.messages.error(fault) from None
            message = f"replan timed out after {self._comm.timeout:g} s: rank {self.rank} is stuck"
            raise errors.TimeoutError(f"{message} on one of its links", [self.rank]) from None
        finally:
            self._comm.close()

    async def gather_scatter(self, item: Any, decide: Decide, *, last: bool = False) -> Any:
        self._deadline.reschedule(None)  # A message's own time-out says who is late.
        answer = await asyncio.to_thread(self._consult, item, decide)
        now = asyncio.get_running_loop().time()
        self._deadline.reschedule(now + self._comm.timeout + _GRACE_S)
        return answer

    def fail(self, error: BaseException) -> None:
        self._comm.abort(str(system.exhaustion_error(error, self.rank) or error))

    def own_address(self) -> str | None:
        return self._job.address

    def round_trip_s(self) -> float:
        return self._job.link_monitor.round_trip_s

    def _consult(self, item: Any, decide: Decide) -> Any:
        if self.rank:
            self._send(item, 0)
            return self._receive(0)
        answers = decide([item, *map(self._receive, range(1, self.size))])
        for rank in range(1, self.size):
            self._send(answers[rank], rank)
        return answers[0]

    def _send(self, item: Any, rank: int) -> None:
        body = np.frombuffer(json.dumps(item).encode(), np.uint8)
        self._comm.send(np.array(len(body), np.int64), rank)
        self._comm.send(body, rank)

    def _receive(self, rank: int) -> Any:
        length = self._comm.recv(np.zeros((), np.int64), rank)
        return json.loads(self._comm.recv(np.empty(length, np.uint8), rank).tobytes())
