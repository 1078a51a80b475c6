"""This machine's network interfaces, and what else a rank says about where it runs."""

import contextlib
import ipaddress
import math
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from allsum.errors import InputError


class Interface(NamedTuple):
    """One address of a device that is up."""

    device: str
    address: str
    prefix: int


def list_interfaces(wanted: Sequence[str] = ()) -> list[Interface]:
    """Return the addresses that another machine might reach, on the `wanted` devices or on all."""
    import psutil

    addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    if wanted and not set(wanted) & set(addresses):
        raise InputError(
            f"ALLSUM_INTERFACES names {', '.join(wanted)}, but this machine has only "
            + ", ".join(addresses)
        )
    found = []
    for device, entries in addresses.items():
        if (wanted and device not in wanted) or (device in states and not states[device].isup):
            continue
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6) or not entry.netmask:
                continue
            address = ipaddress.ip_address(entry.address)
            if not address.is_loopback and not (address.version == 6 and address.is_link_local):
                prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
                found.append(Interface(device, entry.address, prefix))
    return found


def kernel_id() -> str:
    """Return a name that ranks which compete for the same cores have in common."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def core_quota() -> float:
    """Return how many cores' worth of time the container allows."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return math.inf


def core_mask() -> int:
    """Return a bit for each core that this process may run on."""
    return sum(1 << core for core in os.sched_getaffinity(0))
