"""The runtime's calls to the system, most of which differ between Linux and macOS."""

import contextlib
import errno
import math
import os
import socket
import sys
from collections.abc import Iterator

from allsum.errors import ResourceError

LINUX = sys.platform == "linux"
LOOPBACK_DEVICE = "lo" if LINUX else "lo0"
NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)  # Some builds for macOS lack it.

# Not TMPDIR: that may differ from rank to rank, and leaves little of a socket's 104 characters.
_SOCKET_FOLDER = "/tmp"
_IP_BOUND_IF, _IPV6_BOUND_IF = 25, 125  # macOS's, which Python does not name.
_CGROUPS = "/sys/fs/cgroup"
_OUT_OF_MEMORY = "memory. Give it more, or run fewer ranks on its machine"
_EXHAUSTED: dict[int | None, str] = {
    errno.EMFILE: "file descriptors (too many open files). Raise `ulimit -n`",
    errno.ENFILE: "file descriptors (too many open files on its machine). Raise fs.file-max",
    errno.ENOMEM: _OUT_OF_MEMORY,
}


def raise_if_exhausted(error: BaseException) -> None:
    """Raise `error` if it is a lack of descriptors or memory here, and so no peer's fault."""
    if _exhausted(error):
        raise error


def exhaustion_error(error: BaseException, rank: int) -> ResourceError | None:
    """Return the error that names what `rank` has run out of, if `error` is of that kind."""
    what = _exhausted(error)
    return ResourceError(f"rank {rank} ran out of {what}", [rank]) if what else None


@contextlib.contextmanager
def naming_exhaustion(rank: int) -> Iterator[None]:
    """Turn a lack of descriptors or memory in the block into its `exhaustion_error`."""
    try:
        yield
    except (OSError, MemoryError) as error:
        if named := exhaustion_error(error, rank):
            raise named from error
        raise


def _exhausted(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return _OUT_OF_MEMORY
    return _EXHAUSTED.get(error.errno) if isinstance(error, OSError) else None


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
    return read_text("/proc/sys/kernel/random/boot_id") or socket.gethostname()


def core_quota() -> float:
    """Return how many cores' worth of time this process's cgroup, and those above it, allow."""
    least = math.inf
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2.
            mount, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = f"{_CGROUPS}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container the mount may be the process's own group, whatever the path says.
        parts = path.rstrip("/").split("/")
        for depth in range(len(parts)):
            folder = mount + "/".join(parts[: depth + 1])
            words = " ".join(read_text(f"{folder}/{name}") for name in files).split()
            if len(words) == 2 and words[0].isdecimal():  # No limit is "max" or -1.
                least = min(least, int(words[0]) / int(words[1]))
    return least


def usable_cores() -> list[int]:
    """Return the cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if LINUX else range(os.cpu_count() or 1))


def _answers(name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(local_address(name)) != errno.ECONNREFUSED


def read_text(path: str) -> str:
    """Return what a file of the kernel's holds, or "" if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read()).strip()
    except OSError as error:
        raise_if_exhausted(error)
        return ""
