"""Asks the routing tables which way a packet would leave. Nothing is sent on any network.

pyroute2 could ask too, but importing it would take longer than the rest of a cached start.
"""

import os
import socket
import struct
from typing import NamedTuple

from allsum.runtime import system
from allsum.runtime.transport.interfaces import list_interfaces
from allsum.runtime.transport.sockets import family_of

_HEADER = struct.Struct("=IHHII")
_ROUTE = struct.Struct("=8BI")
_ATTRIBUTE = struct.Struct("=HH")
_ERROR, _GET_ROUTE, _REQUEST, _UNICAST = 2, 26, 1, 1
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
    body = b""
    for kind, address in ((_TARGET, target), (_SOURCE, source)):
        if address:
            packed = socket.inet_pton(family, address)
            body += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(packed), kind) + packed
    bits = 32 if family == socket.AF_INET else 128
    body = _ROUTE.pack(family, bits, bits if source else 0, 0, 0, 0, 0, 0, 0) + body
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(5)
        kernel.send(_HEADER.pack(_HEADER.size + len(body), _GET_ROUTE, _REQUEST, 1, 0) + body)
        reply = kernel.recv(1 << 13)
    if _HEADER.unpack_from(reply)[1] == _ERROR:
        number = -struct.unpack_from("=i", reply, _HEADER.size)[0]
        raise OSError(number, os.strerror(number))
    if _ROUTE.unpack_from(reply, _HEADER.size)[7] != _UNICAST:
        raise OSError("this machine has that address too")
    found = _attributes(reply[_HEADER.size + _ROUTE.size :])
    return Exit(
        socket.if_indextoname(struct.unpack("=I", found.get(_DEVICE, bytes(4)))[0]),
        _address(found.get(_GATEWAY) or found.get(_VIA, b"")[2:]),
        source or _address(found.get(_PREFERRED_SOURCE, b"")),
    )


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while len(data) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(data)
        found[kind] = data[_ATTRIBUTE.size : length]
        data = data[max((length + 3) & ~3, _ATTRIBUTE.size) :]
    return found


def _address(packed: bytes) -> str:
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    return socket.inet_ntop(family, packed) if packed else ""
