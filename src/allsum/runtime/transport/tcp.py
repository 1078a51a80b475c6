"""The kernel's counters of a TCP connection, and the choice of its congestion control."""

import contextlib
import socket
import sys

from allsum import _core

_LINUX = sys.platform == "linux"
_SHORT_TRIP_S = 10e-3


def counters(connection: socket.socket) -> _core.ConnectionCounters:
    """Return the counts since the connection was made."""
    return _core.tcp_counters(connection.fileno())


def is_unacknowledged(connection: socket.socket) -> bool:
    """Whether anything that was written has yet to reach the peer's kernel."""
    with contextlib.suppress(OSError):
        connection.getpeername()  # A connection that was reset keeps its count for ever.
        return counters(connection).unacknowledged > 0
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
    if counters(connection).round_trip_s < _SHORT_TRIP_S:
        # An ordinary user may always choose reno, but cubic only where it is allowed.
        for name in (b"cubic", b"reno"):
            with contextlib.suppress(OSError):
                return connection.setsockopt(*option, name)
