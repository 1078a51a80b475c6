"""Builds a network in the kernel: a namespace per host, a bridge per switch, a veth per cable.

Nothing here has a name outside the namespaces, so it all vanishes with the last process in them.
"""

import errno
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import IPv4Interface, IPv4Network, IPv6Interface
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from allsum.errors import InputError
from allsum.lab import linux
from allsum.lab.emulator.emulation import Emulation
from allsum.lab.emulator.extra_topology import full_layout
from allsum.lab.emulator.impairments import ImpairedLinks, middle_end
from allsum.lab.emulator.layout import (
    MAX_SHAPED_BANDWIDTH,
    ROUTED_INTERFACE,
    VethEnd,
    VethPair,
    in_version,
)

_Address = IPv4Interface | IPv6Interface

_ETHERNET_HEADER_BYTES = 14
_MAX_BATCH_BYTES = 65536
_BATCH_SECONDS = 0.00025
_QUEUED_BATCHES_PER_HOST = 32
_JUMBO_FRAME_BYTES = 9014
_FIRST_TABLE = 1000
_ROOT_HANDLE = 0x10000
_STATIC = 0x40  # NUD_NOARP
_PERMANENT = 0x80  # NUD_PERMANENT
_USABLE_AT_ONCE = 0x02  # IFA_F_NODAD
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_ON_BRIDGE = 0x04  # NTF_MASTER

_EVERYWHERE = {
    "ipv6/conf/default/disable_ipv6": 1,
    "bridge/bridge-nf-call-iptables": 0,
    "bridge/bridge-nf-call-arptables": 0,
}
_ON_HOSTS = {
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


def build(
    emulation: Emulation, check_cancelled: Callable[[], None]
) -> tuple[dict[str, int], ImpairedLinks]:
    """Isolate this process and build the network.

    Returns the descriptor of each host's namespace by its routed address, and the impaired links.
    `check_cancelled` is called now and then, and raises to abandon a long build.
    """
    linux.isolate()
    try:
        return _NetworkBuilder(emulation).build(check_cancelled)
    except (OSError, RuntimeError, NetlinkError) as error:
        raise linux.EmulatorUnavailableError(
            f"the emulator cannot build its network ({error}). It needs CAP_NET_ADMIN, a writable "
            "/proc/sys/net, and a kernel with veth, bridge, sch_tbf and policy routing; for "
            "latency and loss also packet sockets, and for --ip also IPv6."
        ) from error


def _host_sysctls(emulation: Emulation) -> dict[str, int]:
    forwards = int(emulation.forward != "none")
    values = _EVERYWHERE | _ON_HOSTS | {"ipv4/ip_forward": forwards}
    if 6 in emulation.ip_versions:
        values |= {
            "ipv6/conf/default/disable_ipv6": 0,
            "ipv6/conf/default/accept_dad": 0,
            "ipv6/conf/default/accept_ra": 0,
            "ipv6/conf/all/forwarding": forwards,
        }
    return values


def _set_sysctls(values: dict[str, int]) -> None:
    for name, value in values.items():
        path = Path("/proc/sys/net", name)
        if path.exists():
            path.write_text(str(value))


def _subnet(port: VethEnd) -> IPv4Network | None:
    return port.address.network if port.address else None


def _add_address(netlink: Any, index: int, address: _Address) -> None:
    flags = _USABLE_AT_ONCE if address.version == 6 else 0
    prefix = address.network.prefixlen
    netlink.addr("add", index=index, address=str(address.ip), prefixlen=prefix, flags=flags)


def _await_carrier(netlink: Any, name: str) -> None:
    """The kernel notices a carrier up to a second late, and drops what is sent before then."""
    deadline = time.monotonic() + 30
    while netlink.link("get", ifname=name)[0].get("IFLA_OPERSTATE") != "UP":
        if time.monotonic() > deadline:
            raise OSError(f"{name} did not come up")
        time.sleep(0.01)


class _NetworkBuilder:
    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        self._layout = full_layout(emulation)
        self._impaired = ImpairedLinks(emulation)
        self._outer = linux.current_namespace()
        self._namespaces: dict[int, int] = {}
        self._ports: dict[int, list[VethEnd]] = defaultdict(list)
        # Hosts' ports by subnet. Those on the management switch have none.
        self._segments: dict[IPv4Network | None, list[VethEnd]] = defaultdict(list)
        for port in self._layout.ports:
            self._ports[port.node].append(port)
            if port.node in self._layout.addresses:
                self._segments[_subnet(port)].append(port)
        # The ends of all veth pairs, by the namespace that they are in.
        self._veth_names: dict[int, list[str]] = defaultdict(list)

    def build(self, check_cancelled: Callable[[], None]) -> tuple[dict[str, int], ImpairedLinks]:
        _set_sysctls(_EVERYWHERE)
        for host in self._layout.addresses:
            self._namespaces[host] = linux.new_namespace()
            _set_sysctls(_host_sysctls(self._emulation))
        with self._inside(self._outer) as netlink:
            for cable in self._layout.cables:
                check_cancelled()
                self._add_link(netlink, cable)
            self._build_switches(netlink)
        for host, namespace in self._namespaces.items():
            check_cancelled()
            with self._inside(namespace) as netlink:
                self._build_host(netlink, host)
        for namespace, veth_names in self._veth_names.items():
            with self._inside(namespace) as netlink:
                for name in veth_names:
                    _await_carrier(netlink, name)
        self._impaired.start()
        names = self._emulation.addresses
        return {names[host]: fd for host, fd in self._namespaces.items()}, self._impaired

    @contextmanager
    def _inside(self, namespace: int) -> Iterator[Any]:
        linux.enter_namespace(namespace)
        try:
            with IPRoute() as netlink:
                yield netlink
        finally:
            linux.enter_namespace(self._outer)

    def _add_link(self, netlink: Any, cable: VethPair) -> None:
        if not self._impaired.needed(cable):
            netlink.link("add", kind="veth", peer=self._veth(cable[1]), **self._veth(cable[0]))
            return
        for port in cable:
            middle = {"ifname": middle_end(port), "mtu": self._emulation.mtu}
            self._veth_names[self._outer].append(middle_end(port))
            netlink.link("add", kind="veth", peer=self._veth(port), **middle)
        self._impaired.join(netlink, cable)

    def _veth(self, port: VethEnd) -> dict[str, Any]:
        namespace, mtu = self._namespaces.get(port.node, self._outer), self._emulation.mtu
        self._veth_names[namespace].append(port.name)
        return {"ifname": port.name, "address": port.mac, "mtu": mtu, "net_ns_fd": namespace}

    def _start_port(self, netlink: Any, port: VethEnd, **settings: int) -> int:
        """Shape a port, bring it up and return its interface index."""
        index = socket.if_nametoindex(port.name)
        if port.bandwidth <= MAX_SHAPED_BANDWIDTH:
            self._shape(netlink, index, port.bandwidth)
        if self._impaired.impairment(port):
            settings["gso_max_segs"] = 1  # Loss is drawn for each frame, not each batch.
        netlink.link("set", index=index, state="up", **settings)
        return index

    def _shape(self, netlink: Any, index: int, bandwidth: float) -> None:
        # TCP hands over a batch of frames at a time.
        frame = self._emulation.mtu + _ETHERNET_HEADER_BYTES
        batch = max(_JUMBO_FRAME_BYTES, frame, int(bandwidth * _BATCH_SECONDS))
        netlink.link("set", index=index, gso_max_segs=min(batch, _MAX_BATCH_BYTES) // frame or 1)
        # The bucket holds one batch to send and one to make up for a late timer, with a little
        # to spare for rounding. More would make short transfers look too fast.
        burst = 2 * batch + 256
        # Sockets keep the queue short by themselves once they know the rate. Before that, every
        # host may send a full window at once, and a loss could stall it for 200 ms.
        limit = _QUEUED_BATCHES_PER_HOST * batch * len(self._namespaces)
        # While it looks for the rate, TCP overshoots by up to twice what the path holds.
        limit = min(limit + int(2 * bandwidth * self._layout.round_trip), 2**31)
        netlink.tc("add", "tbf", index, _ROOT_HANDLE, rate=int(bandwidth), burst=burst, limit=limit)

    def _build_switches(self, netlink: Any) -> None:
        for switch, table in self._layout.forwarding.items():
            bridge = self._add_bridge(netlink, f"switch{switch}")
            indices = {}
            for port in self._ports[switch]:
                index = indices[port.link] = self._start_port(netlink, port, master=bridge)
                netlink.brport(
                    "set",
                    index=index,
                    learning=0,
                    unicast_flood=0,
                    mcast_flood=int(port.multicast),
                    bcast_flood=int(port.broadcast),
                    isolated=int(port.isolated),
                )
            for mac, link in table.items():
                netlink.fdb(
                    "add", ifindex=indices[link], lladdr=mac, state=_STATIC, flags=_ON_BRIDGE
                )

    def _add_bridge(self, netlink: Any, name: str) -> int:
        netlink.link("add", ifname=name, kind="bridge", br_mcast_snooping=0, state="up")
        return socket.if_nametoindex(name)

    def _build_host(self, netlink: Any, host: int) -> None:
        netlink.link("set", index=socket.if_nametoindex("lo"), state="up")
        ports = self._ports[host]
        indices = {port.link: self._start_port(netlink, port) for port in ports}
        if all(port.name != ROUTED_INTERFACE for port in ports):
            # A bridge without ports stands in for a dummy device, which not every kernel has.
            self._add_bridge(netlink, ROUTED_INTERFACE)
        for version in self._emulation.ip_versions:
            own = in_version(self._layout.addresses[host], version)
            _add_address(netlink, socket.if_nametoindex(ROUTED_INTERFACE), own)
            for table, port in enumerate(ports, _FIRST_TABLE):
                if port.address:
                    address = in_version(port.address, version)
                    self._address_port(netlink, indices[port.link], address, table)
                self._add_static_neighbours(netlink, port, indices[port.link], version)
            for route in self._layout.routes[host]:
                via = {"oif": indices[route.link], "prefsrc": str(own.ip)}
                if route.gateway:
                    via["gateway"] = str(in_version(route.gateway, version).ip)
                self._add_route(netlink, dst=str(in_version(route.destination, version)), **via)

    def _address_port(self, netlink: Any, index: int, address: _Address, table: int) -> None:
        _add_address(netlink, index, address)
        # What is sent from a port's address leaves by that port, even on a shared subnet.
        source = {"src": str(address.ip), "src_len": address.max_prefixlen}
        netlink.rule(
            "add", family=_FAMILIES[address.version], table=table, priority=table, **source
        )
        self._add_route(netlink, dst=str(address.network), oif=index, scope="link", table=table)

    def _add_static_neighbours(self, netlink: Any, port: VethEnd, index: int, version: int) -> None:
        """Avoid ARP: loss would stall it, and all namespaces share the limit on its table."""
        for other in self._segments[_subnet(port)]:
            if other.node != port.node:
                address = in_version(other.address or self._layout.addresses[other.node], version)
                entry = {"dst": str(address.ip), "lladdr": other.mac, "state": _PERMANENT}
                netlink.neigh("add", family=_FAMILIES[version], ifindex=index, **entry)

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
