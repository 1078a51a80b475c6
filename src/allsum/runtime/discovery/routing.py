"""Asks Linux's routing tables which way a packet would leave. Nothing is sent on any network.

pyroute2 could ask too, but importing it would take longer than the rest of a cached start.
"""

import os
import socket
import struct
from typing import NamedTuple

from allsum.runtime.sockets import family_of

_HEADER = struct.Struct("=IHHII")
_ROUTE = struct.Struct("=8BI")
_ATTRIBUTE = struct.Struct("=HH")
_ERROR, _GET_ROUTE, _REQUEST, _UNICAST = 2, 26, 1, 1
_TARGET, _SOURCE, _DEVICE, _GATEWAY, _PREFERRED_SOURCE, _VIA = 1, 2, 4, 5, 7, 18


class Exit(NamedTuple):
    """The device that a packet leaves by, its first router if any, and its source address."""

    device: str
    gateway: str
    source: str


def find_exit(target: str, source: str = "") -> Exit:
    """Raise `OSError` if there is no route, or the target is this machine."""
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
