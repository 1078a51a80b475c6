"""What the kernel tells about a TCP connection, and the choice of its congestion control."""

import contextlib
import fcntl
import socket
import struct
import sys
import termios
from typing import NamedTuple

_LINUX = sys.platform == "linux"
# The parts that we read of Linux's struct tcp_info, and of macOS's struct tcp_connection_info.
_LINUX_INFO = struct.Struct("=16xI8xI88xQQ8xIII12xQQ40xI")
_DARWIN_INFO = struct.Struct("=16xI12xI8xI16xQQQQ")
_DARWIN_INFO_OPTION = 0x106
_SHORT_TRIP_S = 10e-3


class TcpInfo(NamedTuple):
    """Counts run from the start of the connection. macOS counts no early packets and no time."""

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
        return cls._parse_linux(raw) if _LINUX else cls._parse_darwin(raw)

    @classmethod
    def of(cls, connection: socket.socket) -> "TcpInfo":
        option = socket.TCP_INFO if _LINUX else _DARWIN_INFO_OPTION
        return cls.parse(connection.getsockopt(socket.IPPROTO_TCP, option, _LINUX_INFO.size))

    @classmethod
    def _parse_linux(cls, raw: bytes) -> "TcpInfo":
        fields = _LINUX_INFO.unpack_from(raw.ljust(_LINUX_INFO.size, b"\0"))
        segment, sacked, acked, received, unsent, trip, packets, busy, refused, early = fields
        counts = segment, acked + sacked * segment, received, unsent, packets, early
        return cls(*counts, trip / 1e6, busy / 1e6, refused / 1e6)

    @classmethod
    def _parse_darwin(cls, raw: bytes) -> "TcpInfo":
        """What is in flight counts as both delivered and unsent, and the trip is an average."""
        segment, queued, trip_ms, sent, resent, packets, received = _DARWIN_INFO.unpack_from(raw)
        return cls(segment, sent - resent, received, queued, packets, 0, trip_ms / 1e3, 0.0, 0.0)


def is_unacknowledged(connection: socket.socket) -> bool:
    """Whether anything that was written has yet to reach the peer's kernel."""
    with contextlib.suppress(OSError):
        connection.getpeername()  # A connection that was reset keeps its count for ever.
        if not _LINUX:
            return TcpInfo.of(connection).unsent > 0
        return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
    return False


def acknowledge_at_once(connection: socket.socket) -> None:
    """Do not delay the next acknowledgement, where that can be asked for."""
    if _LINUX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def avoid_bbr(connection: socket.socket) -> None:
    """Use a loss-based congestion control on a short path.

    BBR sizes its window for an idle path's round trip. With data flowing both ways its
    acknowledgements queue for far longer than that, and it leaves a tenth of the link unused.
    """
    if not _LINUX:
        return
    option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
    if not connection.getsockopt(*option, 16).startswith(b"bbr"):
        return
    if TcpInfo.of(connection).round_trip_s < _SHORT_TRIP_S:
        # An ordinary user may always choose reno, but cubic only where it is allowed.
        for name in (b"cubic", b"reno"):
            with contextlib.suppress(OSError):
                return connection.setsockopt(*option, name)
