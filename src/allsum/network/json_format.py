"""The reader for allsum's own network format."""

import itertools
import unicodedata
from collections.abc import Callable, Iterator, Mapping

from allsum.errors import InputError
from allsum.network import hostlist
from allsum.network.builder import LoadOptions, NetworkBuilder
from allsum.network.documents import as_flag, as_list, fields, place, show, suggest, whole_number
from allsum.network.model import Link, Network, check_names, check_size
from allsum.network.units import parse_duration

# Gives the line of a key of the nth link, else that of the link, else 0.
Locate = Callable[[int, str], int]


_LINK_KEYS = ("between", "from", "to", "bandwidth", "count", "latency", "streams", "interfaces")


class _BandwidthError(InputError):
    """An error in a link's bandwidth, whose own line is reported."""


class NameTable:
    """Finds nodes by the names that a document uses for them."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._nodes = {name: node for node, name in enumerate(names)}
        self._loose: dict[str, list[int]] = {}
        for node, name in enumerate(names):
            self._loose.setdefault(_loosen(name), []).append(node)

    def node(self, written: object) -> int:
        """Return a name's node. Stray spaces and either Unicode spelling of an accent match."""
        name = _name(written)
        if name in self._nodes:
            return self._nodes[name]
        matches = self._loose.get(_loosen(name), [])
        if len(matches) != 1:
            raise InputError(f"unknown name {name!r}{suggest(name, self._nodes)}")
        return matches[0]


def network_from_dict(document: object) -> Network:
    """Build a network from parsed JSON that allsum wrote, where no name stands for a range."""
    builder = NetworkBuilder(LoadOptions())
    read_document(document, builder, ranges=False)
    return builder.build()


def read_document(
    document: object, builder: NetworkBuilder, locate: Locate | None = None, ranges: bool = True
) -> None:
    """Fill an empty builder from parsed JSON or YAML."""
    if isinstance(document, Mapping) and "trees" in document and "network" in document:
        raise InputError("this is a plan, not a network; check it with `allsum verify`")
    keys = ("ranks", "switches", "in_network", "machines", "links", "gpus", "ranges")
    top = fields(document, keys, required=("ranks",))
    ranges &= as_flag(top.get("ranges", True), "'ranges'")
    ranks, switches = (_names(top.get(key, ()), key, ranges) for key in ("ranks", "switches"))
    members = top.get("machines") or {}
    if not isinstance(members, Mapping):
        raise InputError(f'machines must look like {{"m": ["a", "b"]}}, not {show(members)}')
    names = ranks + switches + _names(list(members), "machines", ranges=False)
    entries = as_list(top.get("links", ()), "links")
    check_size(len(names), len(entries))
    check_names(names)
    table = NameTable(names)
    builder.gpus = as_flag(top.get("gpus", False), "'gpus'")
    for name in ranks:
        builder.rank(name)
    for name in switches:
        builder.switch(name)
    for name in _names(top.get("in_network", ()), "in_network", ranges):
        with place("in_network"):
            if not 0 <= (node := table.node(name)) - len(ranks) < len(switches):
                raise InputError(f"{name!r} is not a switch")
            builder.in_network.add(node)
    for name, held in members.items():
        with place(f"machines[{name!r}]"):
            nodes = tuple(map(table.node, _names(held, "a machine's ranks", ranges)))
            if nodes and max(nodes) >= len(ranks):
                raise InputError(f"{names[max(nodes)]!r} is not a rank")
            builder.machine(_name(name), nodes)
    for index, entry in enumerate(entries):
        try:
            builder.links += _links(entry, table, builder, ranges)
            check_size(0, len(builder.links))
        except InputError as error:
            key = "bandwidth" if isinstance(error, _BandwidthError) else ""
            line = locate and locate(index, key)
            where = f"line {line}: " if line else ""
            raise InputError(f"{where}links[{index}]: {error}") from None


def _links(
    entry: object, table: NameTable, builder: NetworkBuilder, ranges: bool
) -> Iterator[Link]:
    link = fields(entry, _LINK_KEYS)
    keys = link.keys() & {"between", "from", "to"}
    if keys == {"between"}:
        ends = as_list(link["between"], "'between'")
        if len(ends) != 2:
            raise InputError(f"'between' must hold two names, not {show(ends)}")
    elif keys == {"from", "to"}:
        ends = [link["from"], link["to"]]
    else:
        raise InputError("a link needs either 'between', or both 'from' and 'to'")
    first, second = map(_name, ends)
    named = hostlist.link_ends(first, second) if ranges else [(first, second)]
    pairs = [(table.node(source), table.node(target)) for source, target in named]
    if not (count := whole_number(link.get("count", 1), "'count'")):
        raise InputError("'count' must be at least 1")
    check_size(0, count * len(pairs))
    with place("'interfaces'"):
        devices = _interfaces(link.get("interfaces") or {}, table, pairs, ranges)
    for source, target in pairs:
        try:
            bandwidth = builder.speed(link.get("bandwidth"))
        except InputError as error:
            raise _BandwidthError(str(error)) from None
        latency, streams = parse_duration(link.get("latency") or "0"), link.get("streams", 1)
        interfaces = devices.get(source, ""), devices.get(target, "")
        duplex = "between" in link
        yield from [Link(source, target, bandwidth, latency, duplex, streams, interfaces)] * count


def _interfaces(
    written: object, table: NameTable, pairs: list[tuple[int, int]], ranges: bool
) -> dict[int, str]:
    """Return the device at each end that names one."""
    if not isinstance(written, Mapping):
        raise InputError(f'expected something like {{"a": "eth0"}}, not {show(written)}')
    devices, ends = {}, set(itertools.chain(*pairs))
    for key, device in written.items():
        check_names([device])
        for end in hostlist.expand_name(_name(key)) if ranges else [key]:
            if table.node(end) not in ends:
                raise InputError(f"{show(end)} is not an end of this link")
            devices[table.node(end)] = device.strip()
    return devices


def _names(value: object, what: str, ranges: bool) -> tuple[str, ...]:
    names: list[str] = []
    if ranges and isinstance(value, str) and hostlist.expand_name(value) != [value]:
        value = [value]
    for index, written in enumerate(as_list(value, what)):
        with place(f"{what}[{index}]"):
            names += hostlist.expand_name(_name(written)) if ranges else [_name(written)]
            check_size(len(names), 0)
            check_names(names[-1:])
    return tuple(names)


def _name(written: object) -> str:
    if isinstance(written, bool) or not isinstance(written, str | int):
        raise InputError(f"expected a name, not {show(written)}")
    return str(written)


def _loosen(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()
