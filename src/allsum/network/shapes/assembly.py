"""Turns a shape's layout into a `Network`: fills its machines with ranks and sets the speeds."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from allsum.network.model import MAX_LINKS, Link, Machine, Network, check_size
from allsum.network.shapes.syntax import ShapeOptions

Pairs = Iterable[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Tier:
    """Links of one kind, each repeated `copies` times. `pairs` is not read until sizes are safe.

    Its ends count the machines, then the switches. With `per_gpu`, the first end is a rank.
    """

    pairs: Pairs
    bandwidth: float
    latency: float
    copies: int = 1
    duplex: bool = True
    per_gpu: bool = False


@dataclass(frozen=True, slots=True)
class ShapeLayout:
    """Machines of `gpus` ranks each, switches, and the links among them."""

    machines: int
    gpus: int
    switches: int
    tiers: list[Tier]


def assemble(layout: ShapeLayout, options: ShapeOptions) -> Network:
    """Build the network, or refuse it before much memory is spent if it is too large."""
    ranks = layout.machines * layout.gpus
    # A server is one more node: a machine, or the switch of its inner fabric.
    servers = layout.machines if layout.gpus > 1 or options.inner else 0
    check_size(ranks + layout.switches + servers, 0)
    first_server = ranks + layout.switches
    nodes = [
        *(range(first_server, first_server + servers) or range(ranks)),
        *range(ranks, first_server),
    ]
    ends = list(itertools.islice(_ends(layout, nodes), MAX_LINKS + 1))
    check_size(0, len(ends))
    shares = _shares(options)
    links = [
        Link(source, target, tier.bandwidth * next(shares), tier.latency, tier.duplex)
        for source, target, tier in ends
    ]
    switches = [f"s{switch}" for switch in range(layout.switches)]
    machines = []
    for server in range(servers):
        members = tuple(range(server * layout.gpus, (server + 1) * layout.gpus))
        if options.inner:
            switches.append(f"m{server}")
            links += [
                Link(rank, nodes[server], options.inner * next(shares), options.inner_latency)
                for rank in members
            ]
        else:
            machines.append(Machine(f"m{server}", members))
    names = tuple(f"r{rank}" for rank in range(ranks))
    return Network(names, tuple(links), tuple(switches), tuple(machines))


def _ends(layout: ShapeLayout, nodes: list[int]) -> Iterator[tuple[int, int, Tier]]:
    for tier in layout.tiers:
        for source, target in tier.pairs:
            for _ in range(tier.copies):
                yield source if tier.per_gpu else nodes[source], nodes[target], tier


def _shares(options: ShapeOptions) -> Iterator[float]:
    """Yield each link's share of its nominal speed. Python keeps `random()` the same for a seed."""
    generator, least = random.Random(options.seed), 1 / options.uneven
    while True:
        yield 1.0 if least == 1 else least + (1 - least) * round(generator.random(), 3)
