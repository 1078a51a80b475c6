"""What the runtime asks of Linux in one way and of macOS in another. TCP's part is in `tcp.py`."""

import contextlib
import errno
import math
import os
import socket
import sys

LINUX = sys.platform == "linux"
LOOPBACK_DEVICE = "lo" if LINUX else "lo0"
NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)  # Some builds for macOS lack it.

# Not TMPDIR: that may differ from rank to rank, and leaves little of a socket's 104 characters.
_SOCKET_FOLDER = "/tmp"
_IP_BOUND_IF, _IPV6_BOUND_IF = 25, 125  # macOS's, which Python does not name.


def local_address(name: str) -> str:
    """Return a Unix socket's address. Linux's leaves no file, and works in one namespace only."""
    return "\0" + name if LINUX else f"{_SOCKET_FOLDER}/{name}"


class LocalServer(socket.socket):
    """A Unix socket to listen on. It removes its file, and any that a dead listener has left."""

    _file = ""

    def __init__(self) -> None:
        super().__init__(socket.AF_UNIX)

    def bind_to(self, name: str) -> None:
        address = local_address(name)
        try:
            self.bind(address)
        except OSError as error:
            if LINUX or error.errno != errno.EADDRINUSE or _answers(name):
                raise
            os.unlink(address)
            self.bind(address)
        self._file = "" if LINUX else address

    def close(self) -> None:
        if file := self._file:
            self._file = ""
            with contextlib.suppress(OSError):
                os.unlink(file)
        super().close()


def bind_to_device(connection: socket.socket, device: str) -> None:
    """Send by this device, whatever the routes say."""
    if LINUX:
        with contextlib.suppress(PermissionError):  # Kernels before 5.7 allow it to root only.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
    elif connection.family == socket.AF_INET:
        connection.setsockopt(socket.IPPROTO_IP, _IP_BOUND_IF, socket.if_nametoindex(device))
    else:
        connection.setsockopt(socket.IPPROTO_IPV6, _IPV6_BOUND_IF, socket.if_nametoindex(device))


def kernel_id() -> str:
    """Return a name that ranks which compete for the same cores have in common."""
    return _read("/proc/sys/kernel/random/boot_id") or socket.gethostname()


def core_quota() -> float:
    """Return how many cores' worth of time the container allows."""
    with contextlib.suppress(ValueError):
        quota, period = _read("/sys/fs/cgroup/cpu.max").split()
        return int(quota) / int(period)
    return math.inf


def usable_cores() -> list[int]:
    """Return the cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if LINUX else range(os.cpu_count() or 1))


def _answers(name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(local_address(name)) != errno.ECONNREFUSED


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read().decode().strip()
    return ""
