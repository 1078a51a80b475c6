"""This rank's engine and connections, from start-up to exit. All its communicators share them."""

import hmac
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from allsum import _core
from allsum.runtime import shutdown
from allsum.runtime.routing.paths import Paths
from allsum.runtime.routing.table import RoutingTable
from allsum.runtime.transport.interfaces import Interface
from allsum.runtime.transport.link_monitor import LinkMonitor
from allsum.settings import Settings

if TYPE_CHECKING:
    from allsum.plans import Plan

# The pool lends half of its credit to one call, and less to each further one.
_CREDIT_BYTES = 24 << 20
# The kernel gets this much of a link's time ahead. More would hide which chunk is most urgent.
_BATCH_S = 1e-3
_BATCH_BYTES = (16 << 10, 1 << 20)
_RELAY_WINDOW_BYTES = 256 << 10
_QUEUEING_S = 1e-3  # Added to every round trip that the network states.
_SPIN_S, _YIELD_S = 20e-6, 200e-6


@dataclass(frozen=True, slots=True)
class Connections:
    """What start-up leaves. `lanes` is by (peer, number); `crowded` means more ranks than cores."""

    rank: int
    paths: Paths
    network_given: bool
    lanes: dict[tuple[int, int], socket.socket] = field(default_factory=dict)
    machine_memory: int | None = None
    crowded: bool = False
    devices: tuple[Interface, ...] = ()  # What the lanes to other machines leave by.
    address: str | None = None  # By which the other machines have reached this one.
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)


class Job:
    """Owns the engine. `world` is the newest group of all the ranks that go on."""

    def __init__(self, connections: Connections, settings: Settings, plan: "Plan | None") -> None:
        self.rank, self.paths = connections.rank, connections.paths
        self.network_given = connections.network_given
        self.plan, self.ports = plan, settings.ports
        self.settings, self.address = settings, connections.address
        self.first_ranks: Sequence[int] = range(len(self.paths.host_of))  # Those of `init()`.
        self.retired_jobs: list[Job] = []  # Jobs that this one replaced, kept for their subgroups.
        self.devices, self._secret = connections.devices, connections.secret
        self.engine = _make_engine(connections)
        _add_lanes(self.engine, connections)
        self.routing = RoutingTable(self.paths, range(len(self.paths.host_of)))
        self.world: _core.Group | None = None
        self._routes: list[tuple[int, ...]] = [() for _ in self.paths.host_of]
        self._closing = threading.Lock()
        self.reroute(self.routing)
        self.engine.start()
        self.link_monitor = LinkMonitor(self.engine, self.paths, self.rank, self.devices)
        self.after_close: list[Callable[[], None]] = []
        shutdown.register(self._close_at_exit)

    def derive_key(self, label: bytes) -> bytes:
        """Return a secret for one purpose, the same on every rank of this job and of no other."""
        return hmac.digest(self._secret, b"key " + label, "sha256")

    def reroute(self, routing: RoutingTable) -> None:
        """Send control frames over what is left."""
        left = RoutingTable(
            self.paths, routing.ranks & self.routing.ranks, routing.lost | self.routing.lost
        )
        for rank in left.ranks:
            self._routes[rank] = left.route(self.rank, rank, data=False) or self._routes[rank]
        self.engine.set_routes(self._routes, left.can_relay)

    def close(self, *, finish: bool = True) -> None:
        """Leave. If `finish`, first end pending calls, and relay while others may need it."""
        if self.engine.inherited or not self._closing.acquire(blocking=False):
            return
        unneeded = False
        try:
            for job in self.retired_jobs:
                job.close(finish=finish)
            if world := self.world:
                if finish:
                    self.engine.settle(None, world.timeout)
                served = sorted(self.routing.ranks) if self.routing.can_relay else []
                patience_s = world.timeout if finish and not world.fault() else 0.0
                unneeded = self.engine.leave(world.id, served, patience_s)
        finally:
            self.link_monitor.stop()
            # Leaving unannounced makes whoever still relies on us as a relay raise, not hang.
            self.engine.close(unneeded)
            shutdown.unregister(self._close_at_exit)
            for callback in self.after_close:
                callback()

    def _close_at_exit(self) -> None:
        self.close(finish=not shutdown.crashed())


def _make_engine(connections: Connections) -> _core.Engine:
    rank, paths = connections.rank, connections.paths
    own_links = [link for link in paths.network.links if paths.host_of[rank] in paths.ends(link)]
    longest_s = max((link.latency for link in paths.network.links), default=0.0)
    in_flight = sum(link.bandwidth for link in own_links) * 4 * longest_s
    return _core.Engine(
        rank,
        len(paths.host_of),
        credit_bytes=_CREDIT_BYTES + int(min(2 * in_flight, 1 << 40)),
        spin_s=0.0 if connections.crowded else _SPIN_S,
        # Yielding the core is quicker than sleeping only when the wait is for a peer's memory.
        yield_s=0.0 if connections.crowded and len(paths.ranks_on) > 1 else _YIELD_S,
    )


def _add_lanes(engine: _core.Engine, connections: Connections) -> None:
    """Choose each connection's transport, and hand it to the engine."""
    rank, paths = connections.rank, connections.paths
    here, (least, most) = paths.host_of[rank], _BATCH_BYTES
    local, machine = paths.ranks_on[here], None
    if connections.machine_memory is not None:
        machine = _core.MachineMemory(connections.machine_memory, len(local), local.index(rank))
    for (peer, number), connection in sorted(connections.lanes.items()):
        if peer in local:
            engine.add_lane(
                "shm",
                connection.detach(),
                hop=paths.hop(rank, peer, None),
                number=number,
                batch_bytes=least,
                relay_window=_RELAY_WINDOW_BYTES,
                machine=machine,
                local_peer=local.index(peer),
            )
            continue
        path = paths.between(here, paths.host_of[peer])[number]
        in_flight = path.bandwidth * (2 * path.latency + _QUEUEING_S)
        engine.add_lane(
            "tcp",
            connection.detach(),
            hop=paths.hop(rank, peer, path.path_class),
            number=number,
            batch_bytes=int(min(max(path.bandwidth / path.streams * _BATCH_S, least), most)),
            relay_window=_RELAY_WINDOW_BYTES + int(min(in_flight, 1 << 40)),
        )
    # A rank's messages to itself go in at one end of this pair, and come out at the other.
    for end, connection in enumerate(socket.socketpair()):
        engine.add_lane(
            "socket",
            connection.detach(),
            hop=rank << 8 | end,
            number=end,
            batch_bytes=least,
            relay_window=most,
        )
