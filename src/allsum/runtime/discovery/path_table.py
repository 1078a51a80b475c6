"""The paths that a handshake has proved, and how to dial each again."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from allsum.runtime.transport.connector import ConnectRequest, Dial, Key
from allsum.runtime.transport.listen_info import ListenInfo

Port = tuple[int, str]  # A machine, as its first rank, and one of its devices.

_COPIES = 4096


class Trail(NamedTuple):
    """A path between two machines. `near` and `source` are the connector's device and address."""

    connector: int
    acceptor: int
    number: int
    near: str
    far: str
    source: str
    target: str
    scope: str  # The device that link-local addresses need.
    round_trip_s: float

    @property
    def ports(self) -> tuple[Port, Port]:
        return (self.connector, self.near), (self.acceptor, self.far)

    def other(self, machine: int) -> int:
        return self.acceptor if machine == self.connector else self.connector


class PathTable:
    """`own` are the trails of this rank's machine. Only rank 0 knows `every` trail."""

    def __init__(
        self,
        rank: int,
        machine_of: Sequence[int],
        offers: Sequence[ListenInfo],
        own: Sequence[Any],
        every: Sequence[Trail],
    ) -> None:
        self.machine_of, self.offers, self.every = machine_of, offers, every
        self.own = [Trail(*each) for each in own]
        self._here = machine_of[rank]
        self._towards: dict[int, list[Trail]] = defaultdict(list)
        for trail in self.own:
            self._towards[trail.other(self._here)].append(trail)

    def find(self, peer: int, near: str, far: str) -> Trail | None:
        """Return the trail from one of our devices to one of the peer's."""
        there = self.machine_of[peer]
        wanted = {(self._here, near), (there, far)}
        return next((trail for trail in self._towards[there] if set(trail.ports) == wanted), None)

    def key(self, peer: int, trail: Trail, copy: int) -> Key:
        """Name one of the connections to a rank over a trail. Both ends name it alike."""
        return peer, self._towards[self.machine_of[peer]].index(trail) * _COPIES + copy

    def wish(self, peer: int, trail: Trail) -> ConnectRequest:
        port = self.offers[peer].port
        if trail.connector == self._here:
            return ConnectRequest(Dial(trail.target, port, trail.source, trail.scope), first=True)
        return ConnectRequest(
            Dial(trail.source, port, device=trail.scope and trail.far), first=False
        )
