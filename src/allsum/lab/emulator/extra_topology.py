"""Parts of an emulated network that a `Network` cannot describe. Touches no kernel."""

import math
from dataclasses import replace
from functools import partial

from allsum.lab.emulator.emulation import Emulation
from allsum.lab.emulator.layout import (
    ROUTED_INTERFACE,
    HostRoute,
    LinkLayout,
    VethEnd,
    VethPair,
    lay_out,
)
from allsum.network import Network

_MANAGEMENT_BANDWIDTH = 125e3
_unshaped_port = partial(VethEnd, bandwidth=math.inf, lossy=False)
_management_port = partial(VethEnd, bandwidth=_MANAGEMENT_BANDWIDTH, lossy=False)


def full_layout(emulation: Emulation) -> LinkLayout:
    """Return everything that `emulation` asks for."""
    layout = lay_out(emulation.network)
    if emulation.broadcast_distance:
        layout = _broadcast_ring(layout, emulation.broadcast_distance)
    if emulation.forward == "none":
        return _with_management_switch(layout, emulation.network)
    return _fully_routed(layout) if emulation.forward == "all" else layout


def _broadcast_ring(star: LinkLayout, distance: int) -> LinkLayout:
    """Put an access switch between each host and the star's hub.

    Multicast passes only between access switches, and unicast only through the hub. All of an
    access switch's ports but the host's are isolated, so nothing is forwarded twice.
    """
    count = len(star.addresses)
    hub, first_access = count, count + 1
    cables: list[VethPair] = []
    forwarding = {hub: {near.mac: count + near.link for near, _ in star.cables}}
    for host, (near, far) in enumerate(star.cables):
        access, link = first_access + host, count + host
        cables.append((replace(near, lossy=False), replace(far, node=access, bandwidth=math.inf)))
        uplink = _unshaped_port(link, 0, access, multicast=False, isolated=True)
        cables.append((uplink, _unshaped_port(link, 1, hub)))
        forwarding[access] = dict.fromkeys(forwarding[hub], link) | {near.mac: near.link}
    in_range = {
        (min(host, other), max(host, other))
        for host in range(count)
        for other in ((host + step) % count for step in range(1, distance + 1))
    }
    for link, pair in enumerate(sorted(in_range), 2 * count):
        near, far = (
            _unshaped_port(link, side, first_access + host, broadcast=False, isolated=True)
            for side, host in enumerate(pair)
        )
        cables.append((near, far))
    return replace(star, cables=cables, forwarding=forwarding)


def _with_management_switch(layout: LinkLayout, network: Network) -> LinkLayout:
    """Make every routed interface a port on one slow switch, so that no machine need forward."""
    switch = max([len(network.names), *(node + 1 for node in layout.forwarding)])
    first_link = max([len(network.links), *(near.link + 1 for near, _ in layout.cables)])
    cables, table, routes = list(layout.cables), {}, {}
    for link, host in enumerate(layout.addresses, first_link):
        own = _management_port(link, 0, host, label=ROUTED_INTERFACE)
        cables.append((own, _management_port(link, 1, switch)))
        table[own.mac] = link
        others = (address for node, address in layout.addresses.items() if node != host)
        routes[host] = [HostRoute(address, link, None) for address in others]
    forwarding = layout.forwarding | {switch: table}
    return replace(layout, cables=cables, forwarding=forwarding, routes=routes)


def _fully_routed(layout: LinkLayout) -> LinkLayout:
    """Send what is meant for any port of a distant machine the way of its routed address."""
    ports = [(port.node, port.address) for port in layout.ports if port.address]
    routes = {}
    for host, known in layout.routes.items():
        subnets = {address.network for node, address in ports if node == host}
        towards = {route.destination: route for route in known}
        routes[host] = known + [
            replace(towards[layout.addresses[node]], destination=str(address.ip))
            for node, address in ports
            if address.network not in subnets
        ]
    return replace(layout, routes=routes)
