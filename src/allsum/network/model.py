"""The `Network` value."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, TypeVar

from allsum.display import Displayable
from allsum.errors import InputError
from allsum.network.units import MAX_BANDWIDTH, MIN_BANDWIDTH, exact_bandwidth, exact_duration

MAX_NODES = 16_384
MAX_LINKS = 262_144
MAX_STREAMS = 64
HOST_RANGE = re.compile(r"\[ ?[0-9]++ ?[-,\N{EN DASH}][-0-9, \N{EN DASH}]++\]")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_Node = TypeVar("_Node")


class DisconnectedError(InputError):
    """Some rank cannot reach some other."""


@dataclass(frozen=True, slots=True)
class Link:
    """One cable. Its ends are node numbers; `bandwidth` is bytes per second, each way if duplex.

    Only the runtime reads the rest: the fewest TCP `streams` that fill the link, and the
    `interfaces` at its source and target, or "" for one that is not known.
    """

    source: int
    target: int
    bandwidth: float
    latency: float = 0.0
    duplex: bool = True
    streams: int = 1
    interfaces: tuple[str, str] = ("", "")


@dataclass(frozen=True, slots=True)
class Machine:
    """Ranks that share memory, and every link that ends at the machine or at one of them."""

    name: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Network(Displayable):
    """Ranks and what joins them. Nodes are numbered ranks first, then switches, then machines.

    `assumptions` says, a sentence each, what was assumed in reading it; equality ignores them.
    `in_network` names the switches that can add and copy, as under SHARP; the others only forward.
    `gpus` says that the ranks are GPUs, which sets the simulator's default costs.
    Raises `InputError` unless every rank can reach every other.
    """

    ranks: tuple[str, ...]
    links: tuple[Link, ...]
    switches: tuple[str, ...] = ()
    machines: tuple[Machine, ...] = ()
    assumptions: tuple[str, ...] = field(default=(), compare=False, repr=False)
    in_network: tuple[str, ...] = ()
    gpus: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("ranks", "links", "switches", "machines", "assumptions"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not self.ranks:
            raise InputError("a network needs at least one rank")
        check_size(len(self.names), len(self.links))
        check_names(self.names)
        object.__setattr__(self, "in_network", self._in_switch_order(self.in_network))
        self._check_machines()
        self._check_links()
        self._check_connected()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every node's name, by node number."""
        return self.ranks + self.switches + tuple(machine.name for machine in self.machines)

    @cached_property
    def hosts(self) -> tuple[int, ...]:
        """For each node, the node that sends and receives for it: its machine, else itself."""
        hosts = list(range(len(self.names)))
        first = len(self.ranks) + len(self.switches)
        for node, machine in enumerate(self.machines, first):
            for rank in machine.ranks:
                hosts[rank] = node
        return tuple(hosts)

    @cached_property
    def arcs(self) -> dict[tuple[int, int], tuple[Link, ...]]:
        """The links that lead from one host to another. Links inside a machine are left out."""
        arcs: dict[tuple[int, int], list[Link]] = {}
        for link in self.links:
            source, target = self.hosts[link.source], self.hosts[link.target]
            if source != target:
                arcs.setdefault((source, target), []).append(link)
                if link.duplex:
                    arcs.setdefault((target, source), []).append(link)
        return {arc: tuple(links) for arc, links in arcs.items()}

    def rank_of(self, rank: int | str) -> int:
        """Return the number of a rank given by name or by number. A name wins over a numeral."""
        if isinstance(rank, str):
            if rank in self.ranks:
                return self.ranks.index(rank)
            if rank.isdecimal() and len(rank) < 10:
                rank = int(rank)
        if isinstance(rank, Integral) and 0 <= int(rank) < len(self.ranks):
            return int(rank)
        raise InputError(
            f"{rank!r} is not a rank; give a number from 0 to {len(self.ranks) - 1} "
            f"or a name ({quote_some(self.ranks)})"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the network in the JSON format. `load_network` gives an equal value back."""
        document: dict[str, Any] = {"ranks": list(self.ranks)}
        if self.switches:
            document["switches"] = list(self.switches)
        if self.in_network:
            document["in_network"] = list(self.in_network)
        if self.machines:
            document["machines"] = {
                machine.name: [self.ranks[rank] for rank in machine.ranks]
                for machine in self.machines
            }
        if self.gpus:
            document["gpus"] = True
        if any(map(HOST_RANGE.search, self.names)):
            document["ranges"] = False
        document["links"] = [self._link_to_dict(link) for link in self.links]
        return document

    def _link_to_dict(self, link: Link) -> dict[str, Any]:
        source, target = self.names[link.source], self.names[link.target]
        entry: dict[str, Any] = (
            {"between": [source, target]} if link.duplex else {"from": source, "to": target}
        )
        entry["bandwidth"] = exact_bandwidth(link.bandwidth)
        if link.latency:
            entry["latency"] = exact_duration(link.latency)
        if link.streams != 1:
            entry["streams"] = link.streams
        if any(link.interfaces):
            named = zip((source, target), link.interfaces, strict=True)
            entry["interfaces"] = {end: device for end, device in named if device}
        return entry

    def _in_switch_order(self, names: Iterable[str]) -> tuple[str, ...]:
        marked = set(names)
        if strays := sorted(marked.difference(self.switches), key=str):
            raise InputError(f"in_network: only switches can be listed, not {quote_some(strays)}")
        return tuple(name for name in self.switches if name in marked)

    def _check_machines(self) -> None:
        owners: dict[int, str] = {}
        for machine in self.machines:
            if not machine.ranks:
                raise InputError(f"machine {machine.name!r} has no ranks; make it a switch")
            for rank in machine.ranks:
                if not 0 <= rank < len(self.ranks):
                    raise InputError(f"machine {machine.name!r} holds {rank}, which is not a rank")
                if rank in owners:
                    raise InputError(
                        f"rank {self.ranks[rank]!r} is listed in machine {owners[rank]!r} "
                        f"and again in machine {machine.name!r}"
                    )
                owners[rank] = machine.name

    def _check_links(self) -> None:
        count = len(self.names)
        for index, link in enumerate(self.links):
            if not (0 <= link.source < count and 0 <= link.target < count):
                cause = f"its ends {link.source} and {link.target} must be from 0 to {count - 1}"
            elif link.source == link.target:
                cause = f"it joins {self.names[link.source]!r} to itself"
            elif not MIN_BANDWIDTH <= link.bandwidth <= MAX_BANDWIDTH:
                cause = (
                    f"the bandwidth {link.bandwidth} is not between "
                    f"{MIN_BANDWIDTH:g} and {MAX_BANDWIDTH:g} B/s"
                )
            elif not 0 <= link.latency < math.inf:
                cause = f"the latency {link.latency} must be finite and not negative"
            elif type(link.streams) is not int or not 1 <= link.streams <= MAX_STREAMS:
                cause = f"'streams' must be from 1 to {MAX_STREAMS}, not {link.streams!r:.40}"
            else:
                continue
            raise InputError(f"links[{index}]: {cause}")

    def _check_connected(self) -> None:
        hosts, first = self.hosts[: len(self.ranks)], repr(self.ranks[0])
        paths = (f"from rank {first} to ", ""), ("from ", f" to {first}")
        for lost, (before, after) in zip(unreachable(hosts, self.arcs), paths, strict=True):
            if lost:
                names = quote_some([self.ranks[rank] for rank in lost])
                raise DisconnectedError(
                    f"no path leads {before}{names}{after}; "
                    "every rank must be able to reach every other"
                )


def check_size(nodes: int, links: int) -> None:
    """Refuse a network that is too large to hold."""
    for count, limit, what in ((nodes, MAX_NODES, "nodes"), (links, MAX_LINKS, "links")):
        if count > limit:
            raise InputError(f"the network is too large: the limit is {limit:,} {what}")


def check_names(names: Iterable[str]) -> None:
    """Refuse names that are repeated, blank, or unsafe to print."""
    seen = set()
    for name in names:
        if not isinstance(name, str) or not name.strip() or _CONTROL.search(name):
            raise InputError(f"the name {name!r} must be text, with no control characters")
        if name in seen:
            raise InputError(
                f"the name {name!r} is used twice; each rank, switch and machine needs its own"
            )
        seen.add(name)


def quote_some(names: Sequence[str], limit: int = 5) -> str:
    """List the first few names for a message."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + rest


def unreachable(
    nodes: Sequence[_Node], arcs: Collection[tuple[_Node, _Node]]
) -> Iterator[list[int]]:
    """Yield the indices of the nodes that the first cannot reach, then of those cut off from it."""
    for direction in (1, -1):
        targets: dict[_Node, list[_Node]] = {}
        for source, target in (arc[::direction] for arc in arcs):
            targets.setdefault(source, []).append(target)
        reached, stack = {nodes[0]}, [nodes[0]]
        while stack:
            fresh = set(targets.get(stack.pop(), ())) - reached
            reached |= fresh
            stack.extend(fresh)
        yield [index for index, node in enumerate(nodes) if node not in reached]
