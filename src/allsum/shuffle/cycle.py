"""One rank's groups for a schedule, which fail together.

Every call has a label that says which step its rank is at, and the core compares labels. Before a
call of all ranks, each rank makes a small call in every group of the cycle (`agree`). A rank that
is still stepping then meets a different label in its next group, and raises instead of waiting.

A group's fault does not reach the other groups by itself. A rank that meets one passes it on to all
its groups, first to the group of all ranks, so that every rank reports the first cause.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from allsum import errors
from allsum.runtime.agreement import broadcast_json, start_max
from allsum.runtime.arrays import Array
from allsum.runtime.calls import Call, PendingCall
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.fault_messages import name_ranks
from allsum.runtime.group import Group
from allsum.shuffle.placement import place
from allsum.shuffle.schedule import Partition, make_schedule
from allsum.shuffle.sharing import Claim, SharedFabric, claim_links, shares_of

_ADVICE = (
    "This shuffle exchange is closed. In a new one, all ranks need the same model and settings, "
    "and the same number of steps before each call of all ranks."
)


class GroupCycle:
    """All ranks make it together. `subject` describes what they average, and must agree."""

    def __init__(
        self,
        comm: Communicator,
        group_size: int,
        schedule: str,
        seed: int,
        size_bytes: int,
        subject: str,
    ) -> None:
        workers = make_schedule(schedule, comm.size, group_size, seed)
        self.comm = comm
        self._all = comm.subgroup(range(comm.size), "shuffle exchange")
        self._groups: list[Communicator | None] = []
        group_of(self._all).messages.advice = _ADVICE
        drawn = f" with seed {seed}" if schedule == "random" else ""
        self.agree(f"{schedule} groups of {group_size}{drawn}, for {subject}")
        whole = group_of(comm)
        network, meaning = whole.routing.network_for(whole.members)
        layout = None
        if comm.rank == 0:  # Two solvers might break ties differently.
            partitions = place(network, workers, size_bytes)
            layout = [(each, claim_links(network, each)) for each in partitions]
        self.partitions: list[Partition] = []
        for groups, claimed in broadcast_json(group_of(self._all), "the groups", layout):
            partition = tuple(map(tuple, groups))
            claims: list[Claim] = list(map(tuple, claimed))
            number = next(i for i, group in enumerate(partition) if comm.rank in group)
            shares = {
                (min(meaning[a], meaning[b]), max(meaning[a], meaning[b])): share
                for (a, b), share in shares_of(network, partition, claims, number).items()
            }
            self.partitions.append(partition)
            self._groups.append(self._join(partition[number], shares))

    def members(self, step: int) -> tuple[int, ...]:
        """Return this rank's group at a step."""
        partition = self.partitions[step % len(self.partitions)]
        return next(group for group in partition if self.comm.rank in group)

    def start_average(self, x: Array, step: int, note: str = "") -> list[PendingCall]:
        """Begin to replace `x` by its mean over this rank's group. Pass the calls to `wait`.

        The group's ranks must agree on `note` as well as on the step.
        """
        # A rank that is done may exit abruptly while other groups still have a step to take.
        if (fault := group_of(self._all).native.fault()) and fault.cause != "died":
            raise self._failure()
        group = self._groups[step % len(self._groups)]
        return [self._start(group, "all_reduce", x, f"step {step + 1}{note}")] if group else []

    def agree(self, label: str, flag: bool = False) -> bool:
        """Check that all ranks have the same label. Return whether any has set `flag`."""
        groups = self._every_group()
        flags = np.full((len(groups), 1), flag, np.uint8)
        pairs = zip(groups, flags, strict=True)
        self.wait([start_max(group, label, x, self.comm.timeout) for group, x in pairs])
        return bool(flags[0, 0])

    def average_all(self, x: Array, label: str) -> None:
        """Replace `x` by its mean over all ranks. Call `agree` first."""
        self.wait([self._start(self._all, "all_reduce", x, label)])

    def broadcast(self, x: Array, label: str) -> None:
        """Replace `x` by rank 0's. Call `agree` first."""
        self.wait([self._start(self._all, "broadcast", x, label)])

    def wait(self, calls: Iterable[PendingCall]) -> None:
        """Finish the calls. If one fails, so do all ranks."""
        try:
            for call in calls:
                call.wait()
        except errors.Error:
            raise self._failure() from None

    def close(self) -> None:
        """Leave all the groups."""
        for group in (self._all, *filter(None, self._groups)):
            group.close()

    def _join(
        self, members: Sequence[int], shares: dict[tuple[int, int], float]
    ) -> Communicator | None:
        if len(members) == 1:
            return None
        parent = group_of(self._all)
        routing = SharedFabric(parent.routing, shares)
        child = parent.child(members, f"shuffle exchange of {name_ranks(members)}", routing)
        return Communicator(child, owns_job=False)

    def _every_group(self) -> list[Group]:
        return [group_of(group) for group in (self._all, *filter(None, self._groups))]

    def _start(self, group: Communicator, collective: str, x: Array, label: str) -> PendingCall:
        op = "avg" if collective == "all_reduce" else "sum"
        call = Call(collective, x, x, op=op, label=label, timeout=self.comm.timeout)
        return group_of(group).native.start(call)

    def _failure(self) -> errors.Error:
        """Pass the first fault on to every group, and return it as an error."""
        groups = self._every_group()
        fault = next(filter(None, (group.native.fault() for group in groups)))
        if fault.cause != "closed":
            for group in groups:
                group.native.abort(fault)
        messages = groups[0].messages
        if fault.cause != "left":
            return messages.error(fault)
        return errors.LeftEarlyError(
            f"{messages.who(fault.ranks)} left a shuffle exchange that others went on with: "
            f"it failed, or took fewer steps. {_ADVICE}",
            messages.members(fault.ranks),
        )
