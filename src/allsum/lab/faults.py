"""Faults that a rank of an emulated network can cause on its own machine's links.

A link is named by its place in the network's `links`, counted from 0.
"""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

from pyroute2 import IPRoute

from allsum.errors import InputError
from allsum.lab import linux
from allsum.lab.emulator.layout import interface_name
from allsum.lab.job import HOSTS_VARIABLE, SWITCHES_VARIABLE

__all__ = ["drop_everything", "drop_multicast", "pull_cable"]

_NO_ARP = 0x80


def pull_cable(link: int) -> None:
    """Take the link down for the rest of the job. Both ends lose their carrier."""
    with IPRoute() as netlink:
        netlink.link("set", index=_interface(link), state="down")


def drop_everything(link: int, dropping: bool = True) -> None:
    """Lose every frame in both directions, with no sign at either end. `False` mends the link."""
    index = _interface(link)
    with IPRoute() as netlink:
        # Under a new MAC address we ignore what the peer sends; without ARP we address our own
        # frames to ourselves, so it ignores those. Unlike a filter, this tells TCP nothing.
        mac = netlink.get_links(index)[0].get("IFLA_ADDRESS")
        netlink.link(
            "set",
            index=index,
            address=("06" if dropping else "02") + mac[2:],
            flags=_NO_ARP if dropping else 0,
            change=_NO_ARP,
        )


def drop_multicast(link: int, dropping: bool = True) -> None:
    """Have the switch at the link's far end pass this machine no multicast. `False` mends it."""

    def at_the_switch() -> None:
        with open(os.environ[SWITCHES_VARIABLE]) as switches:
            linux.enter_namespace(switches.fileno())
        prefix = f"{interface_name(link)}s"
        ports = [index for index, name in socket.if_nameindex() if name.startswith(prefix)]
        if not ports:
            raise InputError(f"link {link} does not lead to a switch")
        with IPRoute() as netlink:
            netlink.brport("set", index=ports[0], mcast_flood=int(not dropping))

    _interface(link)
    with ThreadPoolExecutor(1) as other_thread:  # The caller's stays in its own namespace.
        other_thread.submit(at_the_switch).result()


def _interface(link: int) -> int:
    if HOSTS_VARIABLE not in os.environ:
        raise InputError("faults can be caused only under `allsum run --emulate`")
    try:
        return socket.if_nametoindex(interface_name(link))
    except OSError:
        raise InputError(f"link {link} does not end at this rank's machine") from None
