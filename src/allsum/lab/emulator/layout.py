"""Turns a `Network` into interfaces, addresses and forwarding tables. Touches no kernel.

The runtime matches links to interfaces by rules that this module keeps: each cable between two
hosts has a subnet, each fabric (a connected set of switches) has one, subnets ascend in the order
of the links, and so do the addresses within a fabric's subnet.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface

from allsum.errors import InputError
from allsum.lab.emulator.routes import RouteChooser, RoutedHop
from allsum.network import Link, Network, format_bandwidth, format_duration
from allsum.network.components import DisjointSets

MAX_NODES = 256
MAX_LINKS = 2048
MIN_BANDWIDTH = 12_500.0
# The shaper's rate is 32 bits wide. No CPU drives a veth that fast, so faster links go unshaped.
MAX_SHAPED_BANDWIDTH = 2**32 - 1
MAX_LATENCY_SECONDS = 1.0
ROUTED_INTERFACE = "routed"
# What a one-way link carries backwards, for acknowledgements and control frames.
RETURN_SHARE = 0.05

# 198.18.0.0/15 is set aside for benchmarks, so no real name server or peer is expected there.
_FIRST_SUBNET = IPv4Address("198.18.0.0")
_FIRST_HOST = IPv4Address("198.19.0.1")
_IPV6_PREFIX = IPv6Address("2001:2::")  # Set aside likewise.


@dataclass(frozen=True, slots=True)
class VethEnd:
    """End `side` of a veth pair. It has an address unless it is a switch's.

    What it sends goes at `bandwidth`, takes `latency`, and is impaired if it is `lossy`. A switch
    sends `multicast` and `broadcast` frames only by ports that allow them, and nothing from one
    `isolated` port to another.
    """

    link: int
    side: int
    node: int
    bandwidth: float
    latency: float = 0.0
    address: IPv4Interface | None = None
    label: str | None = None
    lossy: bool = True
    multicast: bool = True
    broadcast: bool = True
    isolated: bool = False

    @property
    def name(self) -> str:
        """The interface's name. Switches share a namespace, so their ports need distinct ones."""
        return self.label or interface_name(self.link) + ("" if self.address else f"s{self.node}")

    @property
    def mac(self) -> str:
        """The interface's Ethernet address."""
        return bytes([2, 0, 0, self.link >> 8, self.link & 255, self.side]).hex(":")


VethPair = tuple[VethEnd, VethEnd]


@dataclass(frozen=True, slots=True)
class HostRoute:
    """A host reaches the address `destination` on link `link`, through `gateway` if any."""

    destination: str
    link: int
    gateway: str | None


@dataclass(frozen=True, slots=True)
class LinkLayout:
    """Everything that the emulator builds. Hosts and switches are keyed by node number.

    `forwarding` gives each switch's link for each MAC address. `round_trip` is the seconds that
    the longest route or link takes there and back.
    """

    addresses: dict[int, str]
    cables: list[VethPair]
    routes: dict[int, list[HostRoute]]
    forwarding: dict[int, dict[str, int]]
    round_trip: float

    @property
    def ports(self) -> list[VethEnd]:
        """Both ends of every cable."""
        return [port for cable in self.cables for port in cable]


def in_version(address: str | IPv4Interface, version: int) -> IPv4Interface | IPv6Interface:
    """Return an IPv4 address, or its IPv6 twin, which ends in the same 32 bits."""
    old = IPv4Interface(address)
    if version == 4:
        return old
    return IPv6Interface((int(_IPV6_PREFIX) + int(old), 96 + old.network.prefixlen))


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
        if link.latency > MAX_LATENCY_SECONDS:
            raise InputError(
                f"links[{index}] has a latency of {format_duration(link.latency)}; "
                f"the emulator's longest is {format_duration(MAX_LATENCY_SECONDS)}"
            )


def lay_out(network: Network) -> LinkLayout:
    """Return the interfaces, addresses and routes of `network`."""
    links = _cabled_links(network)
    switches = range(len(network.ranks), len(network.ranks) + len(network.switches))
    fabrics, spare_links = _find_fabrics(links, switches)
    interfaces = _assign_subnets(links, fabrics)
    cables = [
        _cable(index, link, interfaces, index in spare_links) for index, link in links.items()
    ]
    addresses = routed_addresses(network)
    paths = routed_paths(network)
    latencies = [sum(links[hop.link].latency for hop in path) for path in paths.values()]
    return LinkLayout(
        addresses=addresses,
        cables=cables,
        routes=_route_hosts(paths, addresses, interfaces),
        forwarding=_route_switches(links, cables, switches),
        round_trip=2 * max([0.0, *latencies, *(link.latency for link in links.values())]),
    )


def routed_paths(network: Network) -> dict[tuple[int, int], list[RoutedHop]]:
    """Return the hops from each host to each other's routed address."""
    hosts, chooser = routed_addresses(network), RouteChooser(_hops(_cabled_links(network)))
    paths = {}
    for destination in hosts:
        first = chooser.towards(destination)
        for source in first.keys() & hosts.keys():
            path = paths[source, destination] = [first[source]]
            while path[-1].target != destination:
                path.append(first[path[-1].target])
    return paths


def _cabled_links(network: Network) -> dict[int, Link]:
    """Return the links between hosts and switches, by number. Ranks of one machine need none."""
    hosts = network.hosts
    return {
        index: replace(link, source=hosts[link.source], target=hosts[link.target])
        for index, link in enumerate(network.links)
        if hosts[link.source] != hosts[link.target]
    }


def _find_fabrics(links: dict[int, Link], switches: range) -> tuple[dict[int, int], set[int]]:
    """Label each switch with its fabric, and find the links outside a widest spanning tree."""
    fabrics, spare_links = DisjointSets(switches), set()
    for index, link in sorted(links.items(), key=lambda item: -item[1].bandwidth):
        ends = link.source, link.target
        if all(end in switches for end in ends) and not fabrics.join(*ends):
            spare_links.add(index)
    return {switch: fabrics.find(switch) for switch in switches}, spare_links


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
    index: int, link: Link, interfaces: dict[tuple[int, int], IPv4Interface], spare: bool
) -> VethPair:
    """A `spare` link closes a loop of switches, so it must flood nothing."""
    back = link.bandwidth if link.duplex else link.bandwidth * RETURN_SHARE
    end = partial(VethEnd, index, latency=link.latency, multicast=not spare, broadcast=not spare)
    return (
        end(0, link.source, link.bandwidth, address=interfaces.get((index, link.source))),
        end(1, link.target, back, address=interfaces.get((index, link.target))),
    )


def _hops(links: dict[int, Link]) -> Iterator[RoutedHop]:
    """Yield both directions of every link. Going against a one-way link is a last resort."""
    for index, link in links.items():
        yield RoutedHop(index, link.source, link.target, link.bandwidth)
        yield RoutedHop(index, link.target, link.source, link.bandwidth if link.duplex else 1e-6)


def _route_hosts(
    paths: dict[tuple[int, int], list[RoutedHop]],
    addresses: dict[int, str],
    interfaces: dict[tuple[int, int], IPv4Interface],
) -> dict[int, list[HostRoute]]:
    routes: dict[int, list[HostRoute]] = {host: [] for host in addresses}
    for (host, destination), path in paths.items():
        arrival = next(hop for hop in path if hop.target in addresses)
        gateway = interfaces[arrival.link, arrival.target].ip
        routes[host].append(HostRoute(addresses[destination], path[0].link, str(gateway)))
    return routes


def _route_switches(
    links: dict[int, Link], cables: list[VethPair], switches: range
) -> dict[int, dict[str, int]]:
    chooser = RouteChooser(
        hop for hop in _hops(links) if hop.source in switches and hop.target in switches
    )
    forwarding: dict[int, dict[str, int]] = {switch: {} for switch in switches}
    for cable in cables:
        for near, far in (cable, cable[::-1]):
            if near.node in switches and far.node not in switches:
                forwarding[near.node][far.mac] = near.link
                for switch, hop in chooser.towards(near.node).items():
                    forwarding[switch][far.mac] = hop.link
    return forwarding
