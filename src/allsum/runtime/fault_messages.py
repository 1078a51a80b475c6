"""The core's faults as exceptions and warnings that a person can act on."""

from collections.abc import Iterable, Sequence
from itertools import groupby, zip_longest

from allsum import _core, errors

_STATES = {
    "silent": "stopped answering (suspended, swapped out or cut off)",
    "absent": "did not make the call",
    "blocked": "waited in another call, so the calls wait for each other",
}
_REMEDIES = {
    "memory": "Free some there, or raise its limit (ulimit -v, or the container's)",
    "file descriptors": "It has too many open files: raise its limit (ulimit -n)",
}


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    spans = (str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)


class FaultMessages:
    """Describes one group's faults. The core uses the job's rank numbers, and users the group's."""

    def __init__(
        self, name: str, rank: int, members: Sequence[int], host_names: Sequence[str]
    ) -> None:
        self._name, self._rank, self._host_names = name, rank, host_names
        self.advice = "This communicator has failed; recover() gives a new one."  # Ends each error.
        self._member_of = {rank: member for member, rank in enumerate(members)}

    def error(self, fault: _core.Fault) -> errors.Error:
        """Return a new exception for the fault."""
        if fault.cause == "closed":
            return errors.InputError(f'the communicator "{self._name}" has been closed')
        if fault.cause == "mismatch":
            return errors.MismatchError(self._mismatch(fault))
        message, ranks = self._sentence(fault, self.cause(fault)), self.members(fault.ranks)
        if fault.cause == "timeout":
            return errors.TimeoutError(message, ranks)
        own = fault.cause == "exhausted" and self._rank in fault.ranks
        return (errors.ResourceError if own else errors.PeerError)(message, ranks)

    def cause(self, fault: _core.Fault) -> str:
        """Return a clause that says what happened."""
        who = self.who(fault.ranks)
        match fault.cause:
            case "timeout":
                return f"timed out after {fault.seconds:g} s: {self._lateness(fault)}"
            case "link lost":
                ends = (f"{self.who([rank])} ({self._host_names[rank]})" for rank in fault.ranks)
                return f"the link between {' and '.join(ends)} was lost: {fault.reason}"
            case "exhausted":
                remedy = _REMEDIES.get(fault.reason, "Free some")
                return f"{who} ran out of {fault.reason}. {remedy}"
            case "aborted":
                return f"{who} gave up: {fault.reason}"
            case "died":
                return f"{who} {fault.reason or 'died'}"
            case "mismatch":
                return f"the calls of {who} did not match"
        return f"{who} closed it or exited"

    def warning(self, fault: _core.Fault) -> str:
        """Return what to say of a call that is late, but has not timed out."""
        return (
            f'allsum: "{self._name}" has waited {fault.seconds:.0f} s in {fault.during}: '
            f"{self._lateness(fault)}"
        )

    def members(self, ranks: Iterable[int]) -> list[int]:
        """Return the group's numbers for those of the job's ranks that belong to it."""
        return [self._member_of[rank] for rank in ranks if rank in self._member_of]

    def who(self, ranks: Iterable[int]) -> str:
        """Name ranks by the group's numbers, and by the job's where those differ."""
        inside = sorted(rank for rank in ranks if rank in self._member_of)
        outside = [rank for rank in ranks if rank not in self._member_of]
        names = []
        if inside:
            members = self.members(inside)
            also = "" if members == inside else f" ({name_ranks(inside)} of the job)"
            names.append(name_ranks(members) + also)
        if outside:
            names.append(f"{name_ranks(outside)} of the job, outside this communicator,")
        return " and ".join(names)

    def _sentence(self, fault: _core.Fault, cause: str) -> str:
        during = f" in {fault.during}" if fault.during else ""
        return f'"{self._name}" failed{during}. {cause[0].upper()}{cause[1:]}. {self.advice}'

    def _by_side(self, fault: _core.Fault) -> dict[str, list[int]]:
        sides: dict[str, list[int]] = {}
        for rank, side, label in zip_longest(fault.ranks, fault.sides, fault.labels):
            sides.setdefault(f"{side} for {label}" if label else side, []).append(rank)
        return sides

    def _lateness(self, fault: _core.Fault) -> str:
        states = self._by_side(fault).items()
        told = "; ".join(f"{self.who(ranks)} {_STATES.get(state)}" for state, ranks in states)
        return told or "all ranks entered the call, but it did not finish in time. Raise `timeout`"

    def _mismatch(self, fault: _core.Fault) -> str:
        rows = [(self.who(ranks), side) for side, ranks in self._by_side(fault).items()]
        if fault.absent:
            rows.append((self.who(fault.absent), "not there yet"))
        width = max((len(who) for who, _ in rows), default=0) + 1
        table = "".join(f"  {who + ':':{width}} {side}\n" for who, side in rows)
        return (
            f'ranks disagree on {fault.during} of "{self._name}".\n{table}'
            f"Make the same call on each, with the same count, shape and type. {self.advice}"
        )
