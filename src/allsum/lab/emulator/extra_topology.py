"""Parts of an emulated network that a `Network` cannot describe. Touches no kernel."""

import math
from dataclasses import replace

from allsum.lab.emulator.emulation import Emulation
from allsum.lab.emulator.layout import ROUTED_INTERFACE, Cable, Port, Route, Wiring, wire

_MANAGEMENT_BANDWIDTH = 125e3


def lay_out(emulation: Emulation) -> Wiring:
    """Return everything that `emulation` asks for."""
    wiring = wire(emulation.network)
    if emulation.broadcast_distance:
        wiring = _broadcast_ring(wiring, emulation.broadcast_distance)
    if emulation.forward == "none":
        first_node, first_link = len(emulation.network.names), len(emulation.network.links)
        return _managed(wiring, first_node, first_link)
    return _fully_routed(wiring) if emulation.forward == "all" else wiring


def _hidden_port(link: int, side: int, node: int) -> Port:
    return Port(link, side, node, math.inf, lossy=False)


def _broadcast_ring(star: Wiring, distance: int) -> Wiring:
    """Put a switch, its antenna, between each host and the star's hub.

    Multicast passes only from antenna to antenna, and unicast only through the hub. All of an
    antenna's ports but the host's are isolated from each other, so nothing is passed on twice.
    """
    count = len(star.addresses)
    hub, first_antenna = count, count + 1
    cables: list[Cable] = []
    forwarding = {hub: {near.mac: count + near.link for near, _ in star.cables}}
    for host, (near, far) in enumerate(star.cables):
        antenna, link = first_antenna + host, count + host
        cables.append((replace(near, lossy=False), replace(far, node=antenna, bandwidth=math.inf)))
        uplink = replace(_hidden_port(link, 0, antenna), multicast=False, isolated=True)
        cables.append((uplink, _hidden_port(link, 1, hub)))
        forwarding[antenna] = dict.fromkeys(forwarding[hub], link) | {near.mac: near.link}
    in_range = {
        (min(host, other), max(host, other))
        for host in range(count)
        for other in ((host + step) % count for step in range(1, distance + 1))
    }
    for link, pair in enumerate(sorted(in_range), 2 * count):
        near, far = (
            replace(_hidden_port(link, side, first_antenna + host), broadcast=False, isolated=True)
            for side, host in enumerate(pair)
        )
        cables.append((near, far))
    return replace(star, cables=cables, forwarding=forwarding)


def _managed(wiring: Wiring, first_node: int, first_link: int) -> Wiring:
    """Make every routed interface a port on one slow switch, so that no machine need forward."""
    switch = max([first_node, *(node + 1 for node in wiring.forwarding)])
    first_link = max([first_link, *(near.link + 1 for near, _ in wiring.cables)])
    cables, table, routes = list(wiring.cables), {}, {}
    for link, host in enumerate(wiring.addresses, first_link):
        own = replace(_hidden_port(link, 0, host), bandwidth=_MANAGEMENT_BANDWIDTH)
        far = replace(_hidden_port(link, 1, switch), bandwidth=_MANAGEMENT_BANDWIDTH)
        cables.append((replace(own, label=ROUTED_INTERFACE), far))
        table[own.mac] = link
        others = (address for node, address in wiring.addresses.items() if node != host)
        routes[host] = [Route(address, link, None) for address in others]
    forwarding = wiring.forwarding | {switch: table}
    return replace(wiring, cables=cables, forwarding=forwarding, routes=routes)


def _fully_routed(wiring: Wiring) -> Wiring:
    """Send what is meant for any port of a distant machine the way of its routed address."""
    ports = [(port.node, port.address) for c in wiring.cables for port in c if port.address]
    routes = {}
    for host, known in wiring.routes.items():
        subnets = {address.network for node, address in ports if node == host}
        towards = {route.destination: route for route in known}
        routes[host] = known + [
            replace(towards[wiring.addresses[node]], destination=str(address.ip))
            for node, address in ports
            if address.network not in subnets
        ]
    return replace(wiring, routes=routes)
