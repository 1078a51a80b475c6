"""Builds a network in the kernel: a namespace per host, a bridge per switch, a veth per cable.

Nothing here has a name outside the namespaces, so it all vanishes with the last process in them.
"""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from allsum.errors import InputError
from allsum.lab import linux
from allsum.lab.job import ROUTED_INTERFACE, Emulation
from allsum.lab.wiring import Port, Wiring, interface_name, wire

_ETHERNET_HEADER_BYTES = 14
_MAX_BATCH_BYTES = 65536
# The shaper's rate is 32 bits wide. No CPU drives a veth that fast, so faster links go unshaped.
_MAX_SHAPED_BANDWIDTH = 2**32 - 1
_BATCH_SECONDS = 0.00025
_QUEUED_BATCHES_PER_HOST = 32
_JUMBO_FRAME_BYTES = 9014
_FIRST_TABLE = 1000
_ROOT_HANDLE = 0x10000
_STATIC = 0x40  # NUD_NOARP
_ON_BRIDGE = 0x04  # NTF_MASTER

_EVERYWHERE = {
    "ipv6/conf/default/disable_ipv6": 1,
    "bridge/bridge-nf-call-iptables": 0,
    "bridge/bridge-nf-call-arptables": 0,
}
_ON_HOSTS = {"ipv4/ip_forward": 1} | {
    f"ipv4/conf/{scope}/{name}": value
    for scope in ("all", "default")
    # Routes may differ by direction, and each port must answer ARP for its own address only.
    for name, value in {
        "rp_filter": 0,
        "send_redirects": 0,
        "accept_redirects": 0,
        "arp_ignore": 1,
        "arp_announce": 2,
    }.items()
}


def build(emulation: Emulation, checkpoint: Callable[[], None]) -> dict[str, int]:
    """Isolate this process and build the network. Return each routed address's namespace.

    `checkpoint` is called now and then, and may raise to abandon a long build.
    """
    linux.isolate()
    wiring = wire(emulation.network)
    try:
        return _Builder(emulation, wiring).build(checkpoint)
    except (OSError, NetlinkError) as error:
        raise linux.EmulatorUnavailableError(
            f"the emulator cannot build its network ({error}). It needs CAP_NET_ADMIN, a writable "
            "/proc/sys/net, and a kernel with veth, bridge, sch_tbf and policy routing."
        ) from error


def _set_sysctls(values: dict[str, int]) -> None:
    for name, value in values.items():
        path = Path("/proc/sys/net", name)
        if path.exists():
            path.write_text(str(value))


def _switch_name(switch: int) -> str:
    return f"switch{switch}"


def _port_name(port: Port) -> str:
    name = interface_name(port.link)
    return name if port.address else f"{name}s{port.node}"


def _await_carrier(netlink: Any, name: str) -> None:
    """The kernel notices a carrier up to a second late, and drops what is sent before then."""
    deadline = time.monotonic() + 30
    while netlink.link("get", ifname=name)[0].get("IFLA_OPERSTATE") != "UP":
        if time.monotonic() > deadline:
            raise OSError(f"{name} did not come up")
        time.sleep(0.01)


class _Builder:
    def __init__(self, emulation: Emulation, wiring: Wiring) -> None:
        self._emulation = emulation
        self._wiring = wiring
        self._outer = linux.current_namespace()
        self._namespaces: dict[int, int] = {}
        self._ports: dict[int, list[Port]] = {
            node: [] for node in (*wiring.addresses, *wiring.forwarding)
        }
        for cable in wiring.cables:
            for port in cable:
                self._ports[port.node].append(port)

    def build(self, checkpoint: Callable[[], None]) -> dict[str, int]:
        _set_sysctls(_EVERYWHERE)
        for host in self._wiring.addresses:
            self._namespaces[host] = linux.new_namespace()
            _set_sysctls(_EVERYWHERE | _ON_HOSTS)
        with self._inside(self._outer) as netlink:
            for near, far in self._wiring.cables:
                checkpoint()
                netlink.link("add", kind="veth", peer=self._veth(far), **self._veth(near))
            self._build_switches(netlink)
        for host, namespace in self._namespaces.items():
            checkpoint()
            with self._inside(namespace) as netlink:
                self._build_host(netlink, host)
        for node, ports in self._ports.items():
            with self._inside(self._namespaces.get(node, self._outer)) as netlink:
                for port in ports:
                    _await_carrier(netlink, _port_name(port))
        return {self._wiring.addresses[host]: fd for host, fd in self._namespaces.items()}

    @contextmanager
    def _inside(self, namespace: int) -> Iterator[Any]:
        linux.enter_namespace(namespace)
        try:
            with IPRoute() as netlink:
                yield netlink
        finally:
            linux.enter_namespace(self._outer)

    def _veth(self, port: Port) -> dict[str, Any]:
        return {
            "ifname": _port_name(port),
            "address": port.mac,
            "mtu": self._emulation.mtu,
            "net_ns_fd": self._namespaces.get(port.node, self._outer),
        }

    def _start_port(self, netlink: Any, port: Port, **settings: int) -> int:
        """Shape a port, bring it up and return its interface index."""
        index = socket.if_nametoindex(_port_name(port))
        if port.bandwidth <= _MAX_SHAPED_BANDWIDTH:
            self._shape(netlink, index, port.bandwidth)
        netlink.link("set", index=index, state="up", **settings)
        return index

    def _shape(self, netlink: Any, index: int, bandwidth: float) -> None:
        # TCP hands over a batch of frames at a time.
        frame = self._emulation.mtu + _ETHERNET_HEADER_BYTES
        batch = max(_JUMBO_FRAME_BYTES, frame, int(bandwidth * _BATCH_SECONDS))
        netlink.link("set", index=index, gso_max_segs=min(batch, _MAX_BATCH_BYTES) // frame or 1)
        # The bucket holds one batch to send and one to make up for a late timer, with a little
        # to spare for rounding. More would flatter short transfers.
        burst = 2 * batch + 256
        # Sockets keep the queue short by themselves once they know the rate. Before that, every
        # host may send a full window at once, and a loss could stall it for 200 ms.
        limit = min(_QUEUED_BATCHES_PER_HOST * batch * len(self._namespaces), 2**31)
        netlink.tc("add", "tbf", index, _ROOT_HANDLE, rate=int(bandwidth), burst=burst, limit=limit)

    def _build_switches(self, netlink: Any) -> None:
        for switch, table in self._wiring.forwarding.items():
            bridge = self._add_bridge(netlink, _switch_name(switch))
            indices = {}
            for port in self._ports[switch]:
                index = indices[port.link] = self._start_port(netlink, port, master=bridge)
                flood = int(port.link not in self._wiring.spare_links)
                netlink.brport(
                    "set",
                    index=index,
                    learning=0,
                    unicast_flood=0,
                    mcast_flood=flood,
                    bcast_flood=flood,
                )
            for mac, link in table.items():
                netlink.fdb(
                    "add", ifindex=indices[link], lladdr=mac, state=_STATIC, flags=_ON_BRIDGE
                )

    def _add_bridge(self, netlink: Any, name: str) -> int:
        netlink.link("add", ifname=name, kind="bridge", br_mcast_snooping=0, state="up")
        return socket.if_nametoindex(name)

    def _build_host(self, netlink: Any, host: int) -> None:
        own = self._wiring.addresses[host]
        netlink.link("set", index=socket.if_nametoindex("lo"), state="up")
        # A bridge without ports stands in for a dummy device, which not every kernel has.
        routed = self._add_bridge(netlink, ROUTED_INTERFACE)
        netlink.addr("add", index=routed, address=own, prefixlen=32)
        indices = {}
        for table, port in enumerate(self._ports[host], _FIRST_TABLE):
            assert port.address is not None
            index = indices[port.link] = self._start_port(netlink, port)
            address, subnet = str(port.address.ip), port.address.network
            netlink.addr("add", index=index, address=address, prefixlen=subnet.prefixlen)
            # What is sent from a port's address leaves by that port, even on a shared subnet.
            netlink.rule("add", table=table, priority=table, src=address, src_len=32)
            self._add_route(netlink, dst=str(subnet), oif=index, scope="link", table=table)
        for route in self._wiring.routes[host]:
            self._add_route(
                netlink,
                dst=f"{route.destination}/32",
                gateway=route.gateway,
                oif=indices[route.link],
                prefsrc=own,
            )

    def _add_route(self, netlink: Any, **route: Any) -> None:
        # A route may name any algorithm; a namespace's default only those allowed to everyone.
        congestion = self._emulation.congestion
        if congestion:
            route["metrics"] = {"cc_algo": congestion}
        try:
            netlink.route("add", **route)
        except NetlinkError as error:
            if congestion and error.code == errno.EINVAL:
                known = Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text()
                raise InputError(
                    f"this kernel has no congestion control {congestion!r}; "
                    f"it has {', '.join(known.split())}"
                ) from error
            raise
