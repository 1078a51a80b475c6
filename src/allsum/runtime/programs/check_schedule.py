"""The schedule of the consistency check, in which a group on several machines compares its calls.

Members send their value to their machine's first member. If high-latency links divide the machines
into sites, those send it on to their site's first member. The remaining ranks run recursive
doubling, or send directly to each other if they are few, and pass the result back.
csrc/collectives/consistency_check.h runs it.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from allsum.network.components import representatives
from allsum.runtime.programs.inline import INTERNAL_INLINE_BYTES
from allsum.runtime.routing.paths import Paths
from allsum.runtime.routing.table import RoutingTable

_ALL_AT_ONCE = 4
# A link is long if its latency is at least this, and this share of the longest link's.
_LONG_S, _LONG_SHARE = 1e-3, 1 / 8

Groups = Sequence[Sequence[int]]


class CheckStep(NamedTuple):
    """Send the value so far to `sends`; then replace it by reducing the `operands`' values."""

    sends: Sequence[int] = ()
    operands: Sequence[int] = ()
    completes: bool = False


def steps_for(rank: int, machines: Groups, sites: Groups = ()) -> list[CheckStep]:
    """Return one rank's steps. Partners list their operands alike, and so get the same bits.

    `sites`, if any, divide the machines' first members.
    """
    first, *rest = next(machine for machine in machines if rank in machine)
    if rank != first:
        return [CheckStep([first], [first])]
    between = steps_for(rank, sites) if sites else _between(rank, [each[0] for each in machines])
    return [CheckStep(operands=[first, *rest]), *between, CheckStep(rest)] if rest else between


def group_members(routing: RoutingTable, members: Sequence[int]) -> tuple[Groups, Groups]:
    """Return the machines and the sites, as `steps_for` takes them."""
    machines: dict[int, list[int]] = {}
    for member in members:
        machines.setdefault(routing.paths.host_of[member], []).append(member)
    site_of = _sites(routing.paths)
    sites: dict[int, list[int]] = {}
    for host, there in machines.items():
        sites.setdefault(site_of[host], []).append(there[0])
    return list(machines.values()), list(sites.values()) if len(sites) > 1 else []


def encode_schedule(routing: RoutingTable, members: Sequence[int], rank: int) -> bytes | None:
    """Return `rank`'s steps, or None if the members share a machine and need no schedule."""
    machines, sites = group_members(routing, members)
    if len(machines) == 1:
        return None
    steps = steps_for(rank, machines, sites)
    words = [len(steps)]  # A list starts with its length.
    for step in steps:
        words.append(len(step.sends))
        for route in (routing.route(rank, target) for target in step.sends):
            words += [len(route), *route]
        words += [len(step.operands), *step.operands, step.completes]
    return array("Q", [*words, INTERNAL_INLINE_BYTES]).tobytes()


def _sites(paths: Paths) -> dict[int, int]:
    """Label each node with its site. Nodes that short links join have the same label."""
    nodes, links = range(len(paths.network.names)), paths.network.links
    longest_s = max((link.latency for link in links), default=0.0)
    if longest_s < _LONG_S:
        return dict.fromkeys(nodes, 0)
    short = (link for link in links if link.latency < longest_s * _LONG_SHARE)
    return representatives(nodes, map(paths.ends, short))


def _between(rank: int, ranks: Sequence[int]) -> list[CheckStep]:
    if len(ranks) <= _ALL_AT_ONCE:
        return [CheckStep([other for other in ranks if other != rank], ranks, True)]
    rounds = len(ranks).bit_length() - 1
    # Ranks beyond a power of two are folded into their neighbours first.
    extra = len(ranks) - (1 << rounds)
    folded = dict(zip(ranks[: 2 * extra : 2], ranks[1 : 2 * extra : 2], strict=True))
    for partner, surplus in folded.items():
        if rank == surplus:
            return [CheckStep([partner], [partner])]
    core = [*folded, *ranks[2 * extra :]]
    place = core.index(rank)
    steps = []
    for bit in range(rounds):
        pair = [core[place & ~(1 << bit)], core[place | 1 << bit]]
        steps.append(CheckStep([core[place ^ 1 << bit]], pair, bit == rounds - 1))
    if rank in folded:
        return [CheckStep(operands=[rank, folded[rank]]), *steps, CheckStep([folded[rank]])]
    return steps
