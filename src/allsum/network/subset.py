"""Keeping only some of a network's ranks."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Integral

from allsum.errors import InputError
from allsum.network import hostlist
from allsum.network.builder import NetworkBuilder
from allsum.network.documents import show, suggest
from allsum.network.units import counted


def keep_ranks(builder: NetworkBuilder, wanted: str | Iterable[int | str], relay: bool) -> None:
    """Keep these ranks, in this order. The other hosts become switches if `relay`, else go."""
    kept: dict[int, None] = {}
    for node in _nodes(builder, wanted):
        if node in kept:
            raise InputError(f"{builder.names[node]!r} is listed twice")
        kept[node] = None
    if not kept:
        raise InputError("no rank is listed")
    homes = {rank: machine for machine, ranks in builder.machines.items() for rank in ranks}
    moved = {rank: machine for rank, machine in homes.items() if rank not in kept}
    idle = {rank for rank in builder.ranks if rank not in kept and rank not in homes}
    for machine, ranks in list(builder.machines.items()):
        builder.machines[machine] = tuple(rank for rank in ranks if rank in kept)
        if not builder.machines[machine]:
            del builder.machines[machine]
            idle.add(machine)
    links = []
    for link in builder.links:
        source, target = (moved.get(end, end) for end in (link.source, link.target))
        if source != target and (relay or idle.isdisjoint((source, target))):
            links.append(replace(link, source=source, target=target))
    builder.ranks, builder.links = list(kept), links
    builder.switches += sorted(idle)
    builder.prune()
    if relays := idle.intersection(builder.switches):
        builder.assume(
            f"hosts outside `ranks` forward like switches ({counted(len(relays), 'host')}); "
            "`relay=False` leaves them out"
        )


def _nodes(builder: NetworkBuilder, wanted: str | Iterable[int | str]) -> Iterator[int]:
    """A name wins over a numeral, a range or a host list."""
    named = {builder.names[node]: node for node in reversed(builder.ranks)}
    if isinstance(wanted, str):
        wanted = [wanted] if wanted in named else hostlist.split_items(wanted)
    elif not isinstance(wanted, Iterable):
        raise InputError(f"expected a list of ranks, not {show(wanted)}")
    for item in wanted:
        text = str(item)
        span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
        if text in named and not isinstance(item, Integral):
            yield named[text]
        elif span:
            first, last = int(span[1]), int(span[2] or span[1])
            if not first <= last < len(builder.ranks):
                raise InputError(f"{text} is not within the ranks 0-{len(builder.ranks) - 1}")
            yield from builder.ranks[first : last + 1]
        else:
            for name in hostlist.expand(text) if "[" in text else [text]:
                if name not in named:
                    raise InputError(f"{show(name)} is not a rank{suggest(name, named)}")
                yield named[name]
