"""Queries Linux's tables of devices, addresses and routes. Nothing is sent on any network.

pyroute2 could ask too, but importing it would take longer than the rest of a cached start.
"""

import os
import socket
import struct
from collections.abc import Iterator

_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_ERROR, _DONE = 2, 3
_REQUEST, _DUMP = 1, 0x300


def query(
    kind: int, layout: struct.Struct, request: bytes = b""
) -> Iterator[tuple[tuple[int, ...], dict[int, bytes]]]:
    """Yield the fields and the attributes of each answer. With no `request`, list the table."""
    flags, body = (_REQUEST, request) if request else (_REQUEST | _DUMP, bytes(layout.size))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(5)
        kernel.send(_HEADER.pack(_HEADER.size + len(body), kind, flags, 1, 0) + body)
        while True:
            for answer, data in _split(kernel.recv(1 << 16), _HEADER):
                if answer == _DONE:
                    return
                if answer == _ERROR:
                    number = -struct.unpack_from("=i", data)[0]
                    raise OSError(number, os.strerror(number))
                yield layout.unpack_from(data), dict(_split(data[layout.size :], _ATTRIBUTE))
            if request:
                return


def address_attribute(kind: int, family: int, address: str) -> bytes:
    """Return an attribute of a request, or nothing if `address` is empty."""
    packed = socket.inet_pton(family, address) if address else b""
    return packed and _ATTRIBUTE.pack(_ATTRIBUTE.size + len(packed), kind) + packed


def read_address(packed: bytes) -> str:
    """Return an attribute as an IPv4 or IPv6 address, or "" if it is empty."""
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    return socket.inet_ntop(family, packed) if packed else ""


def _split(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the body of each record. Records start at multiples of four bytes."""
    while len(data) >= header.size:
        length, kind, *_ = header.unpack_from(data)
        yield kind, data[header.size : length]
        data = data[max((length + 3) & ~3, header.size) :]
