"""One rank's communicators for a schedule, and the faults that they share.

Every call carries a label that says where its rank stands, and the core compares labels. A call
of all the ranks begins with a roll call in every group of the cycle. A rank that is still stepping
therefore meets a different label in its next group, whichever that is, and does not wait for ever.

Groups do not hear of each other's faults, so whoever meets one aborts all its groups, that of all
the ranks first. That group then holds the first cause, and every rank reports it.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from allsum import _core, errors
from allsum.errors import LeftEarlyError
from allsum.runtime import codes
from allsum.runtime.arrays import OPS, TYPES, Array
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.fault_messages import name_ranks
from allsum.shuffle.placement import place
from allsum.shuffle.schedule import Partition, make_schedule
from allsum.shuffle.sharing import Claim, SharedFabric, claim_links, shares_of

_LABEL = "shuffle: "
_ADVICE = "All need the same model and settings, and the same steps before each call of all ranks."
_LONGEST_TABLE = 1500


# The errors that name culprits, by the name under which ranks pass them on.
_BLAMING = {kind.__name__: kind for kind in (errors.PeerError, errors.TimeoutError, LeftEarlyError)}


class Circuit:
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
        drawn = f" with seed {seed}" if schedule == "random" else ""
        self.agree(f"{schedule} groups of {group_size}{drawn}, for {subject}")
        whole = group_of(comm)
        network, meaning = whole.routing.network_for(whole.members)
        layout = None
        if comm.rank == 0:  # Two solvers might break ties differently.
            partitions = place(network, workers, size_bytes)
            layout = [(each, claim_links(network, each)) for each in partitions]
        self.partitions: list[Partition] = []
        for groups, claimed in self._from_first(layout):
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

    def start_average(self, x: Array, step: int) -> list[_core.Call]:
        """Begin to replace `x` by its mean over this rank's group. Pass the calls to `wait`."""
        # A rank that is done may exit abruptly while other groups still have a step to take.
        if (fault := group_of(self._all).native.fault()) and fault.cause != "died":
            raise self._failure()
        group = self._groups[step % len(self._groups)]
        return [self._start(group, codes.ALL_REDUCE, "avg", x, f"step {step + 1}")] if group else []

    def agree(self, label: str, flag: bool = False) -> bool:
        """Hold a roll call. Return whether any rank raised its `flag`."""
        groups = [self._all, *filter(None, self._groups)]
        flags = np.full((len(groups), 1), flag, np.uint8)
        pairs = zip(groups, flags, strict=True)
        self.wait([self._start(group, codes.ALL_REDUCE, "max", x, label) for group, x in pairs])
        return bool(flags[0, 0])

    def average_all(self, x: Array, label: str) -> None:
        """Replace `x` by its mean over all ranks. A roll call must come first."""
        self.wait([self._start(self._all, codes.ALL_REDUCE, "avg", x, label)])

    def broadcast(self, x: Array, label: str) -> None:
        """Replace `x` by rank 0's. A roll call must come first."""
        self.wait([self._start(self._all, codes.BROADCAST, "sum", x, label)])

    def wait(self, calls: Iterable[_core.Call]) -> None:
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

    def _from_first(self, value: Any) -> Any:
        text = np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8)
        length = np.array([len(text)])
        self.broadcast(length, "the groups")
        text = np.resize(text, length[0])
        self.broadcast(text, "the groups")
        return json.loads(text.tobytes())

    def _start(
        self, group: Communicator, collective: int, op: str, x: Array, label: str
    ) -> _core.Call:
        arguments = collective, TYPES[x.dtype][0], OPS[op], 0, x, x, _LABEL + label
        return group_of(group).native.start(*arguments, 0, 0, self.comm.timeout)

    def _failure(self) -> errors.Error:
        """Return the first cause as an error, having told all ranks."""
        groups = [self._all, *filter(None, self._groups)]
        fault = next(filter(None, (group_of(group).native.fault() for group in groups)))
        if fault.cause == "closed":
            return group_of(self._all).messages.error(fault)
        error = self._word(fault)
        told = json.dumps([type(error).__name__, str(error), getattr(error, "ranks", [])])
        for group in groups:
            group_of(group).native.abort(_LABEL + told)
        return error

    def _word(self, fault: _core.Fault) -> errors.Error:
        messages = group_of(self._all).messages
        if fault.cause == "aborted" and fault.reason.startswith(_LABEL):
            kind, message, ranks = json.loads(fault.reason.removeprefix(_LABEL))
            blaming = _BLAMING.get(kind)
            return blaming(message, ranks) if blaming else errors.MismatchError(message)
        if fault.cause == "left":
            return LeftEarlyError(
                f"{messages.who(fault.ranks)} left a shuffle exchange that others went on with: "
                f"it failed, or took fewer steps. {_ADVICE}",
                messages.members(fault.ranks),
            )
        if fault.cause != "mismatch":
            return messages.error(fault)
        sides: dict[str, list[int]] = {}
        for rank, side in zip(fault.ranks, fault.sides, strict=True):
            sides.setdefault(side, []).append(rank)
        parts = {side: side.partition(f" of {_LABEL}") for side in sides}
        labels_differ = len({label for _, _, label in parts.values()}) > 1
        table = "".join(
            f"  {messages.who(sides[side])}: {label if labels_differ else f'{label}, {call}'}\n"
            for side, (call, _, label) in parts.items()
        )
        return errors.MismatchError(
            f"ranks disagree in a shuffle exchange.\n{table[:_LONGEST_TABLE]}{_ADVICE}"
        )
