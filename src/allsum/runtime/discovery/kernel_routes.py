"""Asks the routing tables by which device a packet would leave. Nothing is sent on any network."""

import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

from allsum.runtime import system
from allsum.runtime.transport import netlink
from allsum.runtime.transport.interfaces import Interface, list_interfaces
from allsum.runtime.transport.sockets import family_of

_ROUTE = struct.Struct("=8BI")
_GET_ROUTE, _UNICAST = 26, 1
_TARGET, _SOURCE, _DEVICE, _GATEWAY, _PREFERRED_SOURCE, _VIA = 1, 2, 4, 5, 7, 18
_ANY_PORT = 9


class Exit(NamedTuple):
    """The device that a packet leaves by, its first router if any, and its source address."""

    device: str
    gateway: str
    source: str


def find_exit(target: str, source: str = "") -> Exit:
    """Raise `OSError` if there is no route, or the target is this machine."""
    return _ask_netlink(target, source) if system.LINUX else _ask_a_socket(target, source)


def drops_traffic_from(interface: Interface, neighbours: Iterable[str]) -> bool:
    """Whether strict reverse-path filtering drops what all these addresses send to an interface.

    It does if the route back leaves by another device, as with two NICs on one subnet.
    """
    paths = (f"/proc/sys/net/ipv4/conf/{name}/rp_filter" for name in ("all", interface.device))
    if ":" in interface.address or max(map(system.read_text, paths)) != "1":
        return False
    for neighbour in neighbours:
        try:
            if find_exit(neighbour, interface.address).device == interface.device:
                return False
        except OSError as error:
            system.raise_if_exhausted(error)
    return True


def _ask_a_socket(target: str, source: str) -> Exit:
    """macOS sends by the device that has the source address. It names no gateway in this way."""
    devices = {each.address: each.device for each in list_interfaces()}
    if target in devices:
        raise OSError("this machine has that address too")
    with socket.socket(family_of(target), socket.SOCK_DGRAM) as probe:
        probe.bind((source, 0))
        probe.connect((target, _ANY_PORT))
        source = probe.getsockname()[0]
    if source not in devices:
        raise OSError("no interface that is up leads there")
    return Exit(devices[source], "", source)


def _ask_netlink(target: str, source: str) -> Exit:
    family = family_of(target)
    bits = 32 if family == socket.AF_INET else 128
    request = (
        _ROUTE.pack(family, bits, bits if source else 0, 0, 0, 0, 0, 0, 0)
        + netlink.address_attribute(_TARGET, family, target)
        + netlink.address_attribute(_SOURCE, family, source)
    )
    ((*_, kind, _), found), *_ = netlink.query(_GET_ROUTE, _ROUTE, request)
    if kind != _UNICAST:
        raise OSError("this machine has that address too")
    return Exit(
        socket.if_indextoname(struct.unpack("=I", found.get(_DEVICE, bytes(4)))[0]),
        netlink.read_address(found.get(_GATEWAY) or found.get(_VIA, b"")[2:]),
        source or netlink.read_address(found.get(_PREFERRED_SOURCE, b"")),
    )
