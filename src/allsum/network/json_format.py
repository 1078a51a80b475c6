"""The reader for allsum's own network format."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from allsum.errors import InputError
from allsum.network.documents import as_list, fields, place, show, suggest
from allsum.network.model import Link, Machine, Network, check_names, check_size
from allsum.network.units import MissingUnitError, parse_bandwidth, parse_duration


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


def network_from_dict(document: object, bandwidth: float | None = None) -> Network:
    """Build a network from parsed JSON. `bandwidth` serves links with no speed or no unit."""
    if isinstance(document, Mapping) and "trees" in document and "network" in document:
        raise InputError("this is a plan, not a network; check it with `allsum verify`")
    top = fields(document, ("ranks", "switches", "machines", "links"), required=("ranks",))
    ranks, switches = _names(top["ranks"], "ranks"), _names(top.get("switches", ()), "switches")
    members = top.get("machines") or {}
    if not isinstance(members, Mapping):
        raise InputError(f'machines must look like {{"m": ["a", "b"]}}, not {show(members)}')
    names = ranks + switches + _names(list(members), "machines")
    entries = as_list(top.get("links", ()), "links")
    check_size(len(names), len(entries))
    check_names(names)
    table = NameTable(names)
    machines = []
    for name, held in members.items():
        with place(f"machines[{name!r}]"):
            nodes = tuple(table.node(rank) for rank in as_list(held, "a machine's ranks"))
            if nodes and max(nodes) >= len(ranks):
                raise InputError(f"{names[max(nodes)]!r} is not a rank")
            machines.append(Machine(_name(name), nodes))
    links = []
    for index, entry in enumerate(entries):
        with place(f"links[{index}]"):
            links.append(_link(entry, table, bandwidth))
    return Network(ranks, tuple(links), switches, tuple(machines))


def _link(entry: object, table: NameTable, default: float | None) -> Link:
    link = fields(entry, ("between", "from", "to", "bandwidth", "latency", "streams", "interfaces"))
    keys = link.keys() & {"between", "from", "to"}
    if keys == {"between"}:
        ends = as_list(link["between"], "'between'")
        if len(ends) != 2:
            raise InputError(f"'between' must hold two names, not {show(ends)}")
    elif keys == {"from", "to"}:
        ends = [link["from"], link["to"]]
    else:
        raise InputError("a link needs either 'between', or both 'from' and 'to'")
    source, target = map(table.node, ends)
    with place("'interfaces'"):
        interfaces = _interfaces(link.get("interfaces") or {}, table, source, target)
    return Link(
        source=source,
        target=target,
        bandwidth=_bandwidth(link.get("bandwidth", ""), default),
        latency=parse_duration(link.get("latency") or "0"),
        duplex="between" in link,
        streams=link.get("streams", 1),
        interfaces=interfaces,
    )


def _interfaces(written: object, table: NameTable, source: int, target: int) -> tuple[str, str]:
    if not isinstance(written, Mapping):
        raise InputError(f'expected something like {{"a": "eth0"}}, not {show(written)}')
    devices = {}
    for end, device in written.items():
        if table.node(end) not in (source, target):
            raise InputError(f"{show(end)} is not an end of this link")
        check_names([device])
        devices[table.node(end)] = device.strip()
    return devices.get(source, ""), devices.get(target, "")


def _bandwidth(written: Any, default: float | None) -> float:
    try:
        if written == "":
            raise MissingUnitError("'bandwidth' is missing; add it, or give --bandwidth")
        return parse_bandwidth(written)
    except MissingUnitError:
        if default is None:
            raise
        return default


def _names(value: object, what: str) -> tuple[str, ...]:
    names = []
    for index, written in enumerate(as_list(value, what)):
        with place(f"{what}[{index}]"):
            names.append(_name(written))
            check_names(names[-1:])
    return tuple(names)


def _name(written: object) -> str:
    if isinstance(written, bool) or not isinstance(written, str | int):
        raise InputError(f"expected a name, not {show(written)}")
    return str(written)


def _loosen(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()
