"""The fixed pattern over which a group on several machines compares its calls.

Members hand their value to their machine's first member. Those exchange by recursive doubling, or
all at once if they are few, and hand the result back. csrc/engine/exchange.h runs it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from allsum.runtime.fabric import Fabric
from allsum.runtime.words import Words

_ALL_AT_ONCE = 4
# Data rides on the check while sending all of it in every step takes less time than this.
_TINY_S = 100e-6
_TINY_BYTES = (1024, 64 << 10)


class Step(NamedTuple):
    """Send the value so far to `sends`; then it becomes the fold of the `operands`' values."""

    sends: Sequence[int] = ()
    operands: Sequence[int] = ()
    completes: bool = False


def steps_for(rank: int, machines: Sequence[Sequence[int]]) -> list[Step]:
    """Return one rank's steps. Partners list their operands alike, and so get the same bits."""
    first, *rest = next(machine for machine in machines if rank in machine)
    if rank != first:
        return [Step([first], [first])]
    between = _between(rank, [machine[0] for machine in machines])
    return [Step(operands=[first, *rest]), *between, Step(rest)] if rest else between


def encode_pattern(fabric: Fabric, members: Sequence[int], rank: int) -> bytes | None:
    """Return `rank`'s part, or None if the members share a machine and need no pattern."""
    machines: dict[int, list[int]] = {}
    for member in members:
        machines.setdefault(fabric.wiring.host_of[member], []).append(member)
    if len(machines) == 1:
        return None
    slowest = min(link.bandwidth for link in fabric.wiring.network.links)
    tiny_bytes = slowest * _TINY_S / (len(machines) - 1).bit_length()
    steps = steps_for(rank, list(machines.values()))
    words = Words(int(min(max(tiny_bytes, _TINY_BYTES[0]), _TINY_BYTES[1])), len(steps))
    for step in steps:
        words.add(len(step.sends))
        for target in step.sends:
            words.add_list(fabric.route(rank, target))
        words.add_list(step.operands)
        words.add(step.completes)
    return bytes(words)


def _between(rank: int, ranks: Sequence[int]) -> list[Step]:
    if len(ranks) <= _ALL_AT_ONCE:
        return [Step([other for other in ranks if other != rank], ranks, True)]
    rounds = len(ranks).bit_length() - 1
    # Ranks beyond a power of two are folded into their neighbours first.
    extra = len(ranks) - (1 << rounds)
    folded = dict(zip(ranks[: 2 * extra : 2], ranks[1 : 2 * extra : 2], strict=True))
    for partner, guest in folded.items():
        if rank == guest:
            return [Step([partner], [partner])]
    core = [*folded, *ranks[2 * extra :]]
    place = core.index(rank)
    steps = []
    for bit in range(rounds):
        pair = [core[place & ~(1 << bit)], core[place | 1 << bit]]
        steps.append(Step([core[place ^ 1 << bit]], pair, bit == rounds - 1))
    if rank in folded:
        return [Step(operands=[rank, folded[rank]]), *steps, Step([folded[rank]])]
    return steps
