"""Turns a `Network` into interfaces, addresses and forwarding tables. Touches no kernel.

The runtime matches links to interfaces by rules that this module keeps: each cable between two
hosts has a subnet, each fabric (a connected set of switches) has one, subnets ascend in the order
of the links, and so do the addresses within a fabric's subnet.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface

from allsum.errors import InputError
from allsum.lab.routes import Hop, Router
from allsum.network import Link, Network, format_bandwidth

MAX_NODES = 256
MAX_LINKS = 2048
MIN_BANDWIDTH = 12_500.0
# What a one-way link carries backwards, for acknowledgements and control frames.
RETURN_SHARE = 0.05

# 198.18.0.0/15 is set aside for benchmarks, so no real name server or peer is expected there.
_FIRST_SUBNET = IPv4Address("198.18.0.0")
_FIRST_HOST = IPv4Address("198.19.0.1")


@dataclass(frozen=True, slots=True)
class Port:
    """One end of a cable. It sends at `bandwidth`, and has an address unless it is a switch's."""

    link: int
    node: int
    mac: str
    bandwidth: float
    address: IPv4Interface | None


@dataclass(frozen=True, slots=True)
class Route:
    """A host reaches the routed address `destination` through `gateway` on link `link`."""

    destination: str
    link: int
    gateway: str


@dataclass(frozen=True, slots=True)
class Wiring:
    """Everything that the emulator builds. Hosts and switches are keyed by node number.

    `forwarding` gives each switch's link for each MAC address. `spare_links` close a loop of
    switches, so they must carry no broadcasts.
    """

    addresses: dict[int, str]
    cables: list[tuple[Port, Port]]
    routes: dict[int, list[Route]]
    forwarding: dict[int, dict[str, int]]
    spare_links: set[int]


def interface_name(link: int) -> str:
    """Return what the hosts at both ends call link number `link`."""
    return f"link{link}"


def routed_addresses(network: Network) -> dict[int, str]:
    """Return each host's routed address, in the order of the hosts' first ranks."""
    hosts = dict.fromkeys(network.hosts[: len(network.ranks)])
    return {host: str(_FIRST_HOST + index) for index, host in enumerate(hosts)}


def check_limits(network: Network) -> None:
    """Raise `InputError` if the emulator cannot build `network`."""
    for what, count, limit in (
        ("machines", len(routed_addresses(network)), MAX_NODES),
        ("switches", len(network.switches), MAX_NODES),
        ("links", len(network.links), MAX_LINKS),
    ):
        if count > limit:
            raise InputError(f"the network has {count} {what}; the emulator builds at most {limit}")
    for index, link in enumerate(network.links):
        if link.bandwidth < MIN_BANDWIDTH:
            raise InputError(
                f"links[{index}] has {format_bandwidth(link.bandwidth)}; "
                f"the emulator's slowest link is {format_bandwidth(MIN_BANDWIDTH)}"
            )


def wire(network: Network) -> Wiring:
    """Lay `network` out."""
    links = _cabled_links(network)
    switches = range(len(network.ranks), len(network.ranks) + len(network.switches))
    fabrics, spare_links = _find_fabrics(links, switches)
    interfaces = _assign_subnets(links, fabrics)
    cables = [_cable(index, link, interfaces) for index, link in links.items()]
    addresses = routed_addresses(network)
    return Wiring(
        addresses=addresses,
        cables=cables,
        routes=_route_hosts(network, addresses, interfaces),
        forwarding=_route_switches(links, cables, switches),
        spare_links=spare_links,
    )


def routed_paths(network: Network) -> dict[tuple[int, int], list[Hop]]:
    """Return the hops from each host to each other's routed address."""
    hosts, router = routed_addresses(network), Router(_hops(_cabled_links(network)))
    paths = {}
    for destination in hosts:
        first = router.towards(destination)
        for source in first.keys() & hosts.keys():
            path = paths[source, destination] = [first[source]]
            while path[-1].target != destination:
                path.append(first[path[-1].target])
    return paths


def _cabled_links(network: Network) -> dict[int, Link]:
    """Return the links between hosts and switches, by number. Ranks of one machine need none."""
    hosts = network.hosts
    return {
        index: Link(hosts[link.source], hosts[link.target], link.bandwidth, duplex=link.duplex)
        for index, link in enumerate(network.links)
        if hosts[link.source] != hosts[link.target]
    }


def _find_fabrics(links: dict[int, Link], switches: range) -> tuple[dict[int, int], set[int]]:
    """Label each switch with its fabric, and find the links outside a widest spanning tree."""
    fabrics = {switch: switch for switch in switches}
    spare_links = set()
    for index, link in sorted(links.items(), key=lambda item: -item[1].bandwidth):
        if link.source in switches and link.target in switches:
            kept, merged = fabrics[link.source], fabrics[link.target]
            if kept == merged:
                spare_links.add(index)
            else:
                fabrics = {node: kept if old == merged else old for node, old in fabrics.items()}
    return fabrics, spare_links


def _assign_subnets(
    links: dict[int, Link], fabrics: dict[int, int]
) -> dict[tuple[int, int], IPv4Interface]:
    """Give an address to each (link, host) pair."""
    subnets: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for index, link in links.items():
        ends = (link.source, link.target)
        key = next((("fabric", fabrics[end]) for end in ends if end in fabrics), ("cable", index))
        subnets.setdefault(key, []).extend((index, end) for end in ends if end not in fabrics)
    interfaces = {}
    start = int(_FIRST_SUBNET)
    for ports in subnets.values():
        bits = (len(ports) + 1).bit_length()
        start += -start % (1 << bits)
        for offset, port in enumerate(ports, 1):
            interfaces[port] = IPv4Interface((start + offset, 32 - bits))
        start += 1 << bits
    return interfaces


def _cable(
    index: int, link: Link, interfaces: dict[tuple[int, int], IPv4Interface]
) -> tuple[Port, Port]:
    def port(side: int, node: int, bandwidth: float) -> Port:
        mac = bytes([2, 0, 0, index >> 8, index & 255, side]).hex(":")
        return Port(index, node, mac, bandwidth, interfaces.get((index, node)))

    back = link.bandwidth if link.duplex else link.bandwidth * RETURN_SHARE
    return port(0, link.source, link.bandwidth), port(1, link.target, back)


def _hops(links: dict[int, Link]) -> Iterator[Hop]:
    """Yield both directions of every link. Going against a one-way link is a last resort."""
    for index, link in links.items():
        yield Hop(index, link.source, link.target, link.bandwidth)
        yield Hop(index, link.target, link.source, link.bandwidth if link.duplex else 1e-6)


def _route_hosts(
    network: Network, addresses: dict[int, str], interfaces: dict[tuple[int, int], IPv4Interface]
) -> dict[int, list[Route]]:
    routes: dict[int, list[Route]] = {host: [] for host in addresses}
    for (host, destination), path in routed_paths(network).items():
        arrival = next(hop for hop in path if hop.target in addresses)
        gateway = interfaces[arrival.link, arrival.target].ip
        routes[host].append(Route(addresses[destination], path[0].link, str(gateway)))
    return routes


def _route_switches(
    links: dict[int, Link], cables: list[tuple[Port, Port]], switches: range
) -> dict[int, dict[str, int]]:
    router = Router(
        hop for hop in _hops(links) if hop.source in switches and hop.target in switches
    )
    forwarding: dict[int, dict[str, int]] = {switch: {} for switch in switches}
    for cable in cables:
        for near, far in (cable, cable[::-1]):
            if near.node in switches and far.node not in switches:
                forwarding[near.node][far.mac] = near.link
                for switch, hop in router.towards(near.node).items():
                    forwarding[switch][far.mac] = hop.link
    return forwarding
