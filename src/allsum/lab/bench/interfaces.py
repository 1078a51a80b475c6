"""The interfaces that Gloo and Open MPI can use on an emulated network.

allsum finds its interfaces by itself. The peers use only those that they are given, and which
choice is fastest depends on the network and the size, so the benchmark tries each.
"""

from collections import defaultdict
from ipaddress import IPv4Network

from allsum.lab.emulator.layout import lay_out
from allsum.lab.job import Cluster, Emulation

# Each rank's interfaces, joined by commas. Empty where the library finds its own.
Interfaces = tuple[str, ...]


def interface_choices(cluster: Cluster) -> list[Interfaces]:
    """Return the choices that load the links differently. The routed interface comes first."""
    choices = [(cluster.interface,) * cluster.size]
    if cluster.emulation is None:
        return choices
    rails, has_other_links = _rails(cluster.emulation)
    has_routes = cluster.emulation.forward != "none"
    names = tuple(",".join(rail[host] for rail in rails) for host in cluster.hosts)
    if rails and (len(rails) > 1 or has_other_links or not has_routes):
        choices.append(names)
    if rails and has_other_links and has_routes:
        choices.append(tuple(f"{own},{cluster.interface}" for own in names))
    return choices


def _rails(emulation: Emulation) -> tuple[list[dict[str, str]], bool]:
    """Return the rails, and whether any machine has an interface outside them.

    A rail has one interface of every machine, by the machine's address, all on one subnet. Both
    peers assume that an interface reaches every rank, and fail on one that does not. So they use
    any other link only through the routes of the routed interface. Gloo does not bind the sockets
    that it connects, so it gains nothing from a second rail on the same subnet.
    """
    addresses = emulation.addresses
    subnets: dict[IPv4Network, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    ports = lay_out(emulation.network).ports
    for port in ports:
        if port.address:
            subnets[port.address.network][addresses[port.node]].append(port.name)
    rails = [
        dict(zip(hosts, names, strict=True))
        for hosts in subnets.values()
        if len(hosts) == len(addresses)
        for names in zip(*hosts.values(), strict=False)
    ]
    return rails, len(rails) * len(addresses) < sum(bool(port.address) for port in ports)
