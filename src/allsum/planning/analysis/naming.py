"""How a user names a part of a network: a link, a node or a server."""

import re
from collections.abc import Collection, Iterator, Mapping

from allsum.errors import InputError
from allsum.network import Link, Network, hostlist
from allsum.network.documents import show, suggest
from allsum.network.model import quote_some

Way = tuple[int, bool]  # A link's index, and whether this is its own direction.

_SEPARATOR = re.compile(r"(?=(\s*(<->|->|--|[-,;:/ ])\s*))")  # Matches may overlap.
_LONGEST_NAME = 4096


def find_nodes(network: Network, text: str) -> list[int]:
    """Return the nodes that `text` names, if any: one, a host list, or all of a server's.

    A server's nodes are those whose names begin with its own and a slash.
    """
    nodes = {name: node for node, name in enumerate(network.names)}
    if text in nodes:
        return [nodes[text]]
    is_link = "->" in text or any(_readings(nodes, re.sub(r"#\d+$", "", text)))
    is_list = not is_link and re.fullmatch(r"[^\s,\[\]]*\[[\d,-]+\][^\s,\[\]]*", text)
    names = set(hostlist.expand(text) if is_list else [text])
    found = [node for name, node in nodes.items() if {name, name.partition("/")[0]} & names]
    known = {name.partition("/")[0] for name in nodes} | set(nodes)
    if is_list and (unknown := sorted(names - known)):
        raise InputError(f"the network has no node {show(unknown[0])}")
    return found


def ways_at(network: Network, nodes: Collection[int]) -> list[Way]:
    """Return both directions of every cable at these nodes, or at a rank of these machines."""
    hosts = network.hosts
    return [
        (index, forward)
        for index, link in enumerate(network.links)
        if any(end in nodes or hosts[end] in nodes for end in (link.source, link.target))
        for forward in (True, False)
    ]


def cable_name(network: Network, index: int) -> str:
    """Return the text by which `find_ways` finds this one cable."""
    link, names = network.links[index], network.names
    name = f"{names[link.source]} {'<->' if link.duplex else '->'} {names[link.target]}"
    cables = sorted({i for i, _ in _between(network, link.source, link.target, not link.duplex)})
    return name if len(cables) == 1 else f"{name}#{cables.index(index) + 1}"


def find_ways(network: Network, text: str) -> list[Way]:
    """Return the directions of cables that `text` names.

    "a,b" or "a <-> b" is every cable between two nodes, "a,b#2" the second of them alone, and
    "a -> b" one direction.
    """
    nodes = {name: node for node, name in enumerate(network.names)}
    readings, number = set(_readings(nodes, text)), None
    if not readings and (numbered := re.fullmatch(r"(.*)#(\d{1,6})", text)):
        readings, number = set(_readings(nodes, numbered[1].strip())), int(numbered[2])
    if len(readings) != 1:
        raise InputError(_explain(network, text, bool(readings)))
    ((a, b, one_way),) = readings
    names = network.names
    found = _between(network, a, b, one_way)
    if not found:
        peers = [names[y] for x, y in network.arcs if x == network.hosts[a]]
        raise InputError(
            f"no link leads from {names[a]!r} to {names[b]!r}; "
            f"{names[a]!r} has links to {quote_some(peers) or 'nothing'}"
        )
    if number is None:
        return found
    cables = sorted({index for index, _ in found})
    if not 1 <= number <= len(cables):
        raise InputError(f"{show(text)}: the cables there are numbered from 1 to {len(cables)}")
    return [way for way in found if way[0] == cables[number - 1]]


def _readings(nodes: Mapping[str, int], text: str) -> Iterator[tuple[int, int, bool]]:
    """Names may hold separators too, so try to cut the text at each."""
    for cut in _SEPARATOR.finditer(text[:_LONGEST_NAME]):
        first, second = text[: cut.start()], text[cut.end(1) :]
        if first in nodes and second in nodes:
            yield nodes[first], nodes[second], cut[2] == "->"


def _between(network: Network, a: int, b: int, one_way: bool) -> list[Way]:
    """A machine has all its ranks' cables. A rank has the machine's if none ends at the rank."""
    hosts = network.hosts

    def ways(link: Link) -> list[tuple[int, int, bool]]:
        return [(link.source, link.target, True), (link.target, link.source, False)][
            : 1 + link.duplex
        ]

    for pair in ((a, b), (hosts[a], hosts[b])):
        wanted = [pair, pair[::-1]][: 2 - one_way]
        if found := [
            (index, forward)
            for index, link in enumerate(network.links)
            for source, target, forward in ways(link)
            if any(x in (source, hosts[source]) and y in (target, hosts[target]) for x, y in wanted)
        ]:
            return found
    return []


def _explain(network: Network, text: str, ambiguous: bool) -> str:
    if ambiguous:
        return f"{show(text)} could be several links; put ' <-> ' between the two ends"
    ends = re.split(r"\s*(?:<->|->|,)\s*", text)
    if len(ends) == 2:
        unknown = next((end for end in ends if end not in network.names), text)
        return f"the network has no node {show(unknown)}{suggest(unknown, network.names)}"
    example = ",".join(network.names[node] for node in next(iter(network.arcs), (0, 0)))
    hint = suggest(text, network.names) or f"; name a link by its two ends, such as {example!r}"
    return f"{show(text)} is not a link, a rank, a switch or a server{hint}"
