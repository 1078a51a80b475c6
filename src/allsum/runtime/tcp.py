"""What Linux tells about a TCP connection, and the choice of its congestion control."""

import contextlib
import fcntl
import socket
import struct
import termios
from typing import NamedTuple

_INFO = struct.Struct("=16xI8xI88xQQ8xIII12xQQ40xI")  # The parts of struct tcp_info that we read.
_SHORT_TRIP_S = 10e-3


class TcpInfo(NamedTuple):
    """Counts run from the start of the connection."""

    segment_bytes: int
    delivered: int  # Bytes that the peer has acknowledged, in order or not.
    received: int
    unsent: int
    packets_in: int  # Those with data.
    packets_early: int  # Of those, the ones that came before their turn.
    round_trip_s: float  # The shortest seen.
    busy_s: float  # With data unsent or unacknowledged.
    refused_s: float  # Of that, with the peer's window full.

    @classmethod
    def parse(cls, raw: bytes) -> "TcpInfo":
        fields = _INFO.unpack_from(raw.ljust(_INFO.size, b"\0"))
        segment, sacked, acked, received, unsent, trip, packets, busy, refused, early = fields
        counts = segment, acked + sacked * segment, received, unsent, packets, early
        return cls(*counts, trip / 1e6, busy / 1e6, refused / 1e6)

    @classmethod
    def of(cls, connection: socket.socket) -> "TcpInfo":
        return cls.parse(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size))


def is_unacknowledged(connection: socket.socket) -> bool:
    """Whether anything that was written has yet to reach the peer's kernel."""
    with contextlib.suppress(OSError):
        connection.getpeername()  # A connection that was reset keeps its count for ever.
        return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
    return False


def avoid_bbr(connection: socket.socket) -> None:
    """Use a loss-based congestion control on a short path.

    BBR sizes its window for an idle path's round trip. With data flowing both ways its
    acknowledgements queue for far longer than that, and it leaves a tenth of the link unused.
    """
    option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
    if not connection.getsockopt(*option, 16).startswith(b"bbr"):
        return
    if TcpInfo.of(connection).round_trip_s < _SHORT_TRIP_S:
        # An ordinary user may always choose reno, but cubic only where it is allowed.
        for name in (b"cubic", b"reno"):
            with contextlib.suppress(OSError):
                return connection.setsockopt(*option, name)
