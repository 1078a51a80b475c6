"""The Linux calls that the lab needs and Python 3.11 lacks."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
from pathlib import Path

from allsum.errors import Error

_NEW_HOST_NAME = 0x04000000
_NEW_USER = 0x10000000
_NEW_NETWORK = 0x40000000
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


class EmulatorUnavailableError(Error):
    """This system cannot emulate a network. The message says why."""


def _call(function: str, *arguments: int) -> None:
    if getattr(_libc, function)(*map(ctypes.c_ulong, arguments)) != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def isolate() -> None:
    """Move this process, which must have one thread, to a network namespace with no way out.

    Without the privilege for that, first become root of a new user namespace.
    """
    user, group = os.geteuid(), os.getegid()
    try:
        try:
            _call("unshare", _NEW_NETWORK)
        except PermissionError:
            _call("unshare", _NEW_USER | _NEW_NETWORK)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {user} 1")
            Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    except OSError as error:
        raise EmulatorUnavailableError(
            f"the emulator cannot create a network namespace ({error.strerror}). Run it as root "
            "(in a container, with CAP_SYS_ADMIN and CAP_NET_ADMIN) or allow user namespaces "
            "(sysctl user.max_user_namespaces, kernel.apparmor_restrict_unprivileged_userns)."
        ) from error


def current_namespace() -> int:
    """Return a descriptor that keeps this thread's network namespace alive."""
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def new_namespace() -> int:
    """Move this thread to an empty network namespace and return its descriptor."""
    _call("unshare", _NEW_NETWORK)
    return current_namespace()


def enter_namespace(descriptor: int) -> None:
    """Move this thread to a network namespace."""
    _call("setns", descriptor, _NEW_NETWORK)


def enter_host(descriptor: int, name: str) -> None:
    """Move this process to an emulated host: its network namespace and its host name."""
    enter_namespace(descriptor)
    _call("unshare", _NEW_HOST_NAME)
    socket.sethostname(name)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies. Does nothing off Linux."""
    if sys.platform == "linux":
        _call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own. Does nothing off Linux."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # QEMU refuses, as in a container for another CPU.
            _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
