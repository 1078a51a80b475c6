"""Turns measured segments into an ordinary `Network`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from allsum.network import Link, Machine, Network

if TYPE_CHECKING:
    from allsum.runtime.discovery.segments import SwitchTree

_End = tuple[int, str]  # A node of the network, and its device.


def to_network(
    machine_of: Sequence[int],
    nics: Sequence[tuple[int, str]] = (),
    trees: Sequence[SwitchTree] = (),
) -> Network:
    """`machine_of` gives each rank's machine, and `nics` each NIC's, as its first rank."""
    members: dict[int, list[int]] = {}
    for rank, machine in enumerate(machine_of):
        members.setdefault(machine, []).append(rank)
    # A root with two children is only a point on the link between them.
    switches = [
        node
        for root in trees
        for node in root.walk()
        if node.children and (node is not root or len(node.children) > 2)
    ]
    number = {switch: index for index, switch in enumerate(switches, len(machine_of))}
    shared = [first for first, ranks in members.items() if len(ranks) > 1]
    host = {first: index for index, first in enumerate(shared, len(machine_of) + len(switches))}

    def end(node: SwitchTree) -> _End:
        if node.nic is None:
            return number[node], ""
        machine, device = nics[node.nic]
        return host.get(machine, machine), device

    links: list[Link] = []
    for parent in (node for root in trees for node in root.walk() if node.children):
        if parent in number:
            for child in parent.children:
                links += _links(end(child), end(parent), child)
        else:
            a, b = sorted(parent.children, key=end)
            both = replace(a, up=min(a.up, b.down), down=min(a.down, b.up))
            both.latency = a.latency + b.latency
            links += _links(end(a), end(b), replace(both, streams=max(a.streams, b.streams)))
    return Network(
        tuple(f"rank{rank}" for rank in range(len(machine_of))),
        tuple(sorted(links, key=lambda link: (link.source, link.target, link.interfaces))),
        tuple(f"switch{index}" for index in range(len(switches))),
        tuple(Machine(f"machine{list(members).index(m)}", tuple(members[m])) for m in shared),
    )


def _links(low: _End, high: _End, figures: SwitchTree) -> Iterator[Link]:
    duplex = figures.up == figures.down
    directions = [(low, high, figures.up), (high, low, figures.down)]
    for (source, near), (target, far), bandwidth in directions[: 1 if duplex else 2]:
        yield Link(source, target, bandwidth, figures.latency, duplex, figures.streams, (near, far))
