"""One rank's groups for a schedule, which fail together.

Every call has a label that says which step its rank is at, and the core compares labels. Before a
call of all ranks, each rank makes a small call in every group of the cycle (`agree`). A rank that
is still stepping then meets a different label in its next group, and raises instead of waiting.

A group's fault does not reach the other groups by itself. A rank that meets one passes it on to all
its groups, first to the group of all ranks, so that every rank reports the first cause.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from allsum import errors
from allsum.runtime.agreement import broadcast_json, start_max
from allsum.runtime.arrays import Array
from allsum.runtime.calls import Call, PendingCall
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.fault_messages import name_ranks
from allsum.runtime.group import Group
from allsum.shuffle.placement import place
from allsum.shuffle.schedule import Partition, make_schedule, mixing_steps
from allsum.shuffle.sharing import Claim, SharedFabric, claim_links, shares_of
from allsum.shuffle.sites import choose_cycle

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
            cycle = place(network, workers, size_bytes)
            if schedule == "auto":
                cycle = choose_cycle(network, cycle, group_size, size_bytes)
            layout = cycle, [(each, claim_links(network, each)) for each in dict.fromkeys(cycle)]
        order, distinct = broadcast_json(group_of(self._all), "the groups", layout)
        self.partitions: list[Partition] = [tuple(map(tuple, groups)) for groups in order]
        # How many steps a rank's data needs to reach all others.
        self.mixing_steps = (
            mixing_steps(comm.size, group_size) if schedule == "random" else len(self.partitions)
        )
        joined = {}
        for groups, claimed in distinct:
            partition = tuple(map(tuple, groups))
            claims: list[Claim] = list(map(tuple, claimed))
            number = next(i for i, group in enumerate(partition) if comm.rank in group)
            shares = {
                (min(meaning[a], meaning[b]), max(meaning[a], meaning[b])): share
                for (a, b), share in shares_of(network, partition, claims, number).items()
            }
            joined[partition] = self._join(partition[number], shares)
        self._groups = [joined[partition] for partition in self.partitions]

    def joins_all(self, step: int) -> bool:
        """Return whether all ranks form one group at a step."""
        return len(self.partitions[step % len(self.partitions)]) == 1

    def start_average(
        self,
        x: Array,
        step: int,
        note: str = "",
        *,
        compress: str | None = None,
        everyone: bool = False,
    ) -> list[PendingCall]:
        """Begin to replace `x` by its mean over this rank's group. Pass the calls to `wait`.

        The group's ranks must agree on `note` as well as on the step. With `everyone`, all ranks
        form the group, whatever the schedule says.
        """
        # A rank that is done may exit abruptly while other groups still have a step to take.
        if (fault := group_of(self._all).native.fault()) and fault.cause != "died":
            raise self.failure()
        group = self._all if everyone else self._groups[step % len(self._groups)]
        label = f"step {step + 1}{note}"
        return [self._start(group, "all_reduce", x, label, compress)] if group else []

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
            raise self.failure() from None

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Fail on all ranks if this one leaves the block by an exception, with a step half done."""
        try:
            yield
        except BaseException as error:
            if not any(group.native.fault() for group in self._every_group()):
                for group in self._every_group():
                    group.native.abort(error)
            raise

    def failure(self) -> errors.Error:
        """Pass the first fault on to every group, and return it as an error."""
        groups = self._every_group()
        fault = next(filter(None, (group.native.fault() for group in groups)))
        if fault.cause != "closed":
            for group in groups:
                group.native.abort(fault)
        if fault.cause != "left":
            return groups[0].native.error(fault)
        messages = groups[0].messages
        return errors.LeftEarlyError(
            f"{messages.who(fault.ranks)} left a shuffle exchange that others went on with: "
            f"it failed, or took fewer steps. {_ADVICE}",
            messages.members(fault.ranks),
        )

    def close(self) -> None:
        """Leave all the groups."""
        for group in self._communicators():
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

    def _communicators(self) -> list[Communicator]:
        return [self._all, *dict.fromkeys(filter(None, self._groups))]

    def _every_group(self) -> list[Group]:
        return [group_of(group) for group in self._communicators()]

    def _start(
        self,
        group: Communicator,
        collective: str,
        x: Array,
        label: str,
        compress: str | None = None,
    ) -> PendingCall:
        op = "avg" if collective == "all_reduce" else "sum"
        call = Call(
            collective, x, x, op=op, label=label, timeout=self.comm.timeout, compress=compress
        )
        return group_of(group).native.start(call)
