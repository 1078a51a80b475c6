"""A network after some of its links have failed."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from allsum.errors import InputError
from allsum.network import Link, Network
from allsum.network.documents import show, suggest
from allsum.network.model import quote_some

_SEPARATOR = re.compile(r"(?=(\s*(<->|->|--|[-,;:/ ])\s*))")  # Matches may overlap.
_LONGEST_NAME = 4096


def without(network: Network, failures: Iterable[str]) -> Network:
    """Return the network less what each of `failures` names.

    "a,b" or "a <-> b" is every cable between two nodes, "a,b#2" the second of them alone, "a -> b"
    one direction, and a switch's name all its cables. Raises `InputError` for an unknown link, and
    if some rank is then cut off.
    """
    nodes = {name: node for node, name in enumerate(network.names)}
    lost = {way for failure in failures for way in _find(network, nodes, failure)}
    links = []
    for index, link in enumerate(network.links):
        forward, backward = (index, True) not in lost, link.duplex and (index, False) not in lost
        if forward:
            links.append(replace(link, duplex=backward))
        elif backward:
            links.append(replace(link, source=link.target, target=link.source, duplex=False))
    try:
        return replace(network, links=tuple(links))
    except InputError as error:
        raise InputError(f"that cuts the network: {error}") from None


def _find(network: Network, nodes: Mapping[str, int], failure: str) -> list[tuple[int, bool]]:
    """Return each link that fails, by its index and whether in its own direction."""
    text = failure.strip()
    if text in network.switches:
        cables = [i for i, x in enumerate(network.links) if nodes[text] in (x.source, x.target)]
        return [(index, forward) for index in cables for forward in (True, False)]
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


def _between(network: Network, a: int, b: int, one_way: bool) -> list[tuple[int, bool]]:
    """Prefer cables that end at these very nodes to others of their machines."""

    def ways(link: Link) -> list[tuple[int, int, bool]]:
        return [(link.source, link.target, True), (link.target, link.source, False)][
            : 1 + link.duplex
        ]

    for stands_for in (range(len(network.names)), network.hosts):
        wanted = [(stands_for[a], stands_for[b]), (stands_for[b], stands_for[a])][: 2 - one_way]
        if found := [
            (index, forward)
            for index, link in enumerate(network.links)
            for source, target, forward in ways(link)
            if (stands_for[source], stands_for[target]) in wanted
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
    return f"{show(text)} is not a link; name its two ends, such as {example!r}, or a switch"
