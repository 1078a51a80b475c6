"""This machine's network interfaces."""

import ipaddress
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from allsum.errors import InputError


class Interface(NamedTuple):
    """One address of a device that is up."""

    device: str
    address: str
    prefix: int

    @property
    def link_local(self) -> bool:
        """Whether it is an IPv6 address that means something only together with a device."""
        return self.address.startswith("fe80:")


def list_interfaces(wanted: Sequence[str] = ()) -> list[Interface]:
    """Return the addresses that another machine might reach, on the `wanted` devices or on all."""
    import psutil

    addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    chosen = [name for name in addresses if any(fnmatchcase(name, each) for each in wanted or "*")]
    if not chosen:
        raise InputError(
            f"ALLSUM_INTERFACES names {', '.join(wanted)}, but this machine has only "
            + ", ".join(addresses)
        )
    found = []
    for device, entries in addresses.items():
        if device not in chosen or (device in states and not states[device].isup):
            continue
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6) or not entry.netmask:
                continue
            address = entry.address.partition("%")[0]
            if not ipaddress.ip_address(address).is_loopback:
                prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
                found.append(Interface(device, address, prefix))
    return found
