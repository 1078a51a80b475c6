"""What to emulate: a network, and all that the emulator adds to it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from allsum.errors import InputError
from allsum.lab.emulator import layout
from allsum.network import Network, NetworkSource, load_network, parse_bandwidth
from allsum.network.documents import place
from allsum.network.shapes.syntax import parse_shape, shape_name

_IP_VERSIONS = {"4": (4,), "6": (6,), "dual": (4, 6)}
_FORWARDING = ("routed", "all", "none")
_MIN_IPV6_MTU = 1280


@dataclass(frozen=True, slots=True)
class Impairment:
    """The chances, from 0 to 1, that a link loses, duplicates or holds back a frame."""

    loss: float = 0.0
    duplicate: float = 0.0
    reorder: float = 0.0
    seed: int | None = None
    spare_tcp: bool = False

    def __post_init__(self) -> None:
        for name in ("loss", "duplicate", "reorder"):
            if not 0 <= (chance := getattr(self, name)) < 1:
                raise InputError(f"{name} must be at least 0 and under 100%, not {100 * chance:g}%")

    def __bool__(self) -> bool:
        return bool(self.loss or self.duplicate or self.reorder)


@dataclass(frozen=True, slots=True)
class Emulation:
    """A network to emulate. The fields are the options of `allsum run`; see docs/emulator.md.

    With a `broadcast_distance`, the network is a star that stands for a broadcast ring.
    """

    network: Network
    mtu: int = 9000
    congestion: str | None = None
    hidden: bool = False
    impairment: Impairment = Impairment()
    ip: str = "4"
    forward: str = "routed"
    broadcast_distance: int | None = None

    def __post_init__(self) -> None:
        layout.check_limits(self.network)
        if self.ip not in _IP_VERSIONS:
            raise InputError(f"ip must be '4', '6' or 'dual', not {self.ip!r}")
        if self.forward not in _FORWARDING:
            raise InputError(f"forward must be 'routed', 'all' or 'none', not {self.forward!r}")
        least = _MIN_IPV6_MTU if 6 in self.ip_versions else 576
        if not least <= self.mtu <= 65535:
            raise InputError(f"the MTU must be from {least} to 65535, not {self.mtu}")
        if self.congestion is not None and not re.fullmatch(r"[\w-]{1,15}", self.congestion):
            raise InputError(f"{self.congestion!r} is not the name of a congestion control")
        if self.broadcast_distance is not None:
            _check_broadcast_ring(self.network, self.broadcast_distance)

    @classmethod
    def named(cls, source: NetworkSource, bandwidth: str | None = None, **fields: Any) -> Self:
        """Emulate whatever `load_network` takes, or a ring such as `broadcast-ring:12`."""
        if not isinstance(source, str) or shape_name(source) != "broadcast-ring":
            return cls(load_network(source, bandwidth), **fields)
        default = None if bandwidth is None else parse_bandwidth(bandwidth)
        with place(source):
            (count,), options = parse_shape(source, "12", [1], ["distance", "latency"], default)
            if count > layout.MAX_NODES:
                raise InputError(f"the emulator builds at most {layout.MAX_NODES} machines")
            star = load_network(f"star:{count}", options.bandwidth)
            _check_broadcast_ring(star, options.distance)
        links = tuple(replace(link, latency=options.latency / 2) for link in star.links)
        return cls(replace(star, links=links), broadcast_distance=options.distance, **fields)

    @property
    def ip_versions(self) -> tuple[int, ...]:
        """The versions of IP that machines speak. The first serves the rendezvous."""
        return _IP_VERSIONS[self.ip]

    @property
    def addresses(self) -> dict[int, str]:
        """Each host's routed address, which is also its name, by node number."""
        return {
            host: str(layout.in_version(address, self.ip_versions[0]).ip)
            for host, address in layout.routed_addresses(self.network).items()
        }


def _check_broadcast_ring(network: Network, distance: int) -> None:
    count = len(network.ranks)
    if [(link.source, link.target) for link in network.links] != [(r, count) for r in range(count)]:
        raise InputError("a broadcast ring needs a star as its network")
    if count < 2:
        raise InputError("a broadcast ring needs at least 2 nodes")
    most = min(count // 2, layout.MAX_LINKS // count)
    if not 1 <= distance <= most:
        raise InputError(f"with {count} nodes the distance must be from 1 to {most}")
