"""How the survivors of a fault agree on who and what is left.

Each rank announces its view over the connections that still work, and merges the views that it
hears. Views only grow, so they converge. Once every survivor proposes the same view, they try a
barrier in the group that it names. A second fault fails that barrier, or a later call, and the same
agreement goes on in its next round. There is no leader, and no need of the rendezvous.

At most one side of a split goes on. A side needs a majority of the last group that formed, leaving
out only ranks that are proved gone and had not gone on without it. A rank never takes back an
exclusion, so it cannot count towards two sides, in this recovery or a later one.
"""

import json
import time
from collections import Counter
from dataclasses import dataclass, replace

from allsum import errors
from allsum.runtime.calls import Call
from allsum.runtime.group import Epoch, Group, make_id
from allsum.runtime.routing.table import LaneId, RoutingTable

# How long to wait for a rank that a time-out has already named.
_SUSPECTS_S = 2.0
# The lanes of one cable are found lost within this time of each other.
_SETTLING_S = 3.0
# If the same survivors fail this often to form their group, excluding more ranks will not help.
_ATTEMPTS = 4
_POLL_S = 0.05


@dataclass(frozen=True, slots=True)
class View:
    """`base` is the last group known to have formed. `proved_gone` is a subset of `out`."""

    round: int
    base: frozenset[int]
    out: frozenset[int]
    proved_gone: frozenset[int]
    lost: frozenset[LaneId]

    @property
    def survivors(self) -> frozenset[int]:
        return self.base - self.out

    @property
    def has_quorum(self) -> bool:
        """Whether the survivors are a majority. Of two equal halves, the lowest rank's is one."""
        possible = self.base - self.proved_gone
        twice = 2 * len(self.survivors)
        return twice > len(possible) or (twice == len(possible) and min(possible) in self.survivors)

    def merge(self, other: "View") -> "View":
        return View(
            max(self.round, other.round),
            self.base & other.base,
            self.out | other.out,
            self.proved_gone | other.proved_gone,
            self.lost | other.lost,
        )

    def to_list(self) -> list[object]:
        return [
            self.round,
            *map(sorted, (self.base, self.out, self.proved_gone)),
            sorted(self.lost),
        ]


def _decode(proposal: str) -> tuple[View, int]:
    (number, base, out, proved_gone, lost), calls = json.loads(proposal)
    lanes = frozenset(map(tuple, lost))
    return View(number, frozenset(base), frozenset(out), frozenset(proved_gone), lanes), calls


class Recovery:
    """One rank's part in one agreement. With `force`, it needs no majority."""

    def __init__(self, failed: Group, *, force: bool = False) -> None:
        self._failed, self._job, self._engine = failed, failed.job, failed.job.engine
        self._force, self._timeout = force, failed.native.timeout
        self._calls = failed.epoch.calls + failed.native.completed()
        everyone = frozenset(range(len(self._job.paths.host_of)))
        out, members = everyone - failed.routing.ranks, frozenset(failed.members)
        self._view = View(failed.epoch.round + 1, members, out, frozenset(), failed.routing.lost)
        self._proposed: View | None = None
        self._views: dict[int, tuple[View, int]] = {}
        self._changed = self._settled = time.monotonic()
        self._failures: Counter[View] = Counter()
        self._suspects: set[int] = set()
        self._suspect(failed)

    def run(self) -> Group:
        """Return the survivors' group, or raise `PeerError` if this rank may not go on."""
        while True:
            version = self._merge_health()
            self._exclude_absent()
            if self._view != self._proposed:
                self._proposed, self._changed = self._view, time.monotonic()
                proposal = json.dumps([self._view.to_list(), self._calls])
                self._engine.propose(self._failed.epoch.id, proposal)
            self._check_quorum()
            if self._laggards() or time.monotonic() < self._settled:
                self._engine.await_health_change(version, _POLL_S)
            elif group := self._try_group():
                return group

    def _suspect(self, group: Group) -> None:
        fault = group.native.fault()
        if fault and fault.cause == "timeout":
            self._suspects = set(fault.ranks)

    def _merge_health(self) -> int:
        """Merge what the failure detector knows into the view, and return its version."""
        health = self._engine.health(self._failed.epoch.id)
        self._views = {rank: _decode(proposal) for rank, proposal in health.proposals.items()}
        view, excluded_us = self._view, set()
        for rank, (theirs, _) in self._views.items():
            if rank not in self._view.out:  # Ignore proposals from excluded ranks.
                view = view.merge(theirs)
            if self._job.rank in theirs.out:
                excluded_us.add(rank)
        departed = set(self._failed.native.departed()) - self._views.keys()
        proved_gone = view.proved_gone | departed | (health.proved_gone - excluded_us)
        view = replace(view, out=view.out | health.gone | proved_gone, proved_gone=proved_gone)
        view = replace(view, lost=view.lost | health.lost)
        if view.lost != self._view.lost:
            self._settled = time.monotonic() + _SETTLING_S
        self._view = view
        return health.version

    def _laggards(self) -> set[int]:
        views = {rank: view for rank, (view, _) in self._views.items()}
        others = self._view.survivors - {self._job.rank}
        return {rank for rank in others if views.get(rank) != self._view}

    def _routing(self) -> RoutingTable:
        return RoutingTable(
            self._job.paths, self._failed.routing.ranks - self._view.out, self._view.lost
        )

    def _exclude_absent(self) -> None:
        """Exclude the ranks that have not answered in time, and those that we cannot reach."""
        out = set(self._view.out)
        if self._view == self._proposed:
            waited = time.monotonic() - self._changed
            if waited > self._timeout:
                out |= self._laggards()
            elif waited > _SUSPECTS_S:
                out |= self._suspects & self._laggards()
        out |= self._suspects - self._view.base  # Timed-out relays that are not members.
        self._view = replace(self._view, out=frozenset(out))
        if self._view != self._proposed and self._job.rank not in out:
            routing = self._routing()
            unreachable = routing.ranks - routing.routes_from(self._job.rank).keys()
            self._view = replace(self._view, out=self._view.out | unreachable)

    def _check_quorum(self) -> None:
        view, messages = self._view, self._failed.messages
        if self._job.rank not in view.survivors:
            cause, culprits = "the others have gone on without this rank", {self._job.rank}
        elif not (view.has_quorum or self._force):
            culprits = set((view.base & view.out) - view.proved_gone)
            cause = (
                f"this side has only {messages.who(view.survivors)}, which is not a majority, and "
                f"{messages.who(culprits)} may have gone on without it. If you know that the "
                "missing ranks are dead, call recover(force=True) on every survivor"
            )
        else:
            return
        # This error speaks for the links that were lost meanwhile, so closing need not.
        self._engine.take_loss(self._engine.errors_told(), set(self._failed.routing.ranks))
        message = f'"{self._failed.name}" cannot recover: {cause}'
        raise errors.PeerError(message, messages.members(culprits))

    def _try_group(self) -> Group | None:
        """Return the group of the view's survivors, or None after starting another round."""
        view, group = self._view, None
        others = view.survivors - {self._job.rank}
        try:
            group = self._make_group(others)
            barrier = group.native.start(Call("barrier", internal=True))
            while not barrier.wait(_POLL_S):
                proposals = self._engine.health(self._failed.epoch.id).proposals
                if any(_decode(proposals[rank])[0] != view for rank in others):
                    group.native.abort("it learnt of another fault while recovering")
        except errors.Error:
            if group:
                self._suspect(group)
                group.close()
            self._failures[replace(view, round=0)] += 1
            if self._failures[replace(view, round=0)] == _ATTEMPTS:
                raise
            self._view = replace(view, round=view.round + 1)
            return None
        return group

    def _make_group(self, others: frozenset[int]) -> Group:
        view, failed, routing = self._view, self._failed, self._routing()
        calls = min([self._calls, *(self._views[rank][1] for rank in others)])
        self._job.reroute(routing)
        return Group(
            self._job,
            routing,
            [rank for rank in failed.members if rank in view.survivors],
            id=make_id(failed.epoch.id, view.to_list()),
            name=failed.name,
            timeout=self._timeout,
            epoch=Epoch(failed.epoch.id, view.round, calls),
        )
