"""This rank's engine and connections, from start-up to exit. All its communicators share them."""

import hmac
import logging
import math
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from allsum import _core, errors
from allsum._core import healing
from allsum.runtime import shutdown
from allsum.runtime.delivery import Delivery, OpenGroup
from allsum.runtime.routing.paths import Paths
from allsum.runtime.routing.table import LaneId, RoutingTable
from allsum.runtime.threads import ThreadBudget, start_thread
from allsum.runtime.tracing import TraceWriter
from allsum.runtime.transport.interfaces import Interface
from allsum.runtime.transport.io_threads import count_io_threads
from allsum.runtime.transport.link_monitor import LinkMonitor, RememberRates
from allsum.settings import EnvSettings

if TYPE_CHECKING:
    from allsum._core.tls import Session
    from allsum.plans import Plan
    from allsum.runtime.transport.healer import Healer
    from allsum.runtime.transport.peer_socket import PeerSocket
    from allsum.runtime.transport.redial import Redialler

# The pool lends half of its credit to one call, and less to each further one.
_CREDIT_BYTES = 24 << 20
# The kernel holds this much sending time. With more, an urgent chunk would queue behind it.
_BATCH_S = 1e-3
_BATCH_BYTES = (16 << 10, 1 << 20)
_RELAY_WINDOW_BYTES = 256 << 10
_QUEUEING_S = 1e-3  # Added to every round trip that the network states.
_SPIN_S, _YIELD_S = 20e-6, 200e-6
_SHORT_CALL_S = 1e-3  # A longer call waits for its links, and leaves crowded cores to others.


@dataclass(frozen=True, slots=True)
class Connections:
    """What start-up made. `lanes` is by (peer, number); `crowded` means more ranks than cores."""

    rank: int
    paths: Paths
    network_given: bool
    lanes: dict[tuple[int, int], socket.socket] = field(default_factory=dict)
    machine_memory: int | None = None
    budget: ThreadBudget = field(default_factory=ThreadBudget)
    crowded: bool = False
    shared_cores: bool = False  # All ranks are crowded onto the cores of one kernel.
    devices: tuple[Interface, ...] = ()  # The NICs of the lanes to other machines.
    tls: dict[tuple[int, int], "Session"] = field(default_factory=dict)  # Of encrypted lanes.
    address: str | None = None  # Where the other machines reached this one.
    remember_rates: RememberRates | None = None  # Corrects the link table.
    redialler: "Redialler | None" = None  # If lanes to other hosts are to heal.
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)


class JobState:
    """Owns the engine, and decides when it may close."""

    def __init__(
        self, connections: Connections, settings: EnvSettings, plan: "Plan | None"
    ) -> None:
        self.rank, self.paths = connections.rank, connections.paths
        self.network_given, self.shared_cores = connections.network_given, connections.shared_cores
        self.plan, self.ports = plan, settings.ports
        self.settings, self.address = settings, connections.address
        self.original_ranks: Sequence[int] = range(len(self.paths.host_of))  # Those of `init()`.
        self.devices, self._secret = connections.devices, connections.secret
        self.encrypted = frozenset(connections.tls)  # The lanes under TLS, as (peer, number).
        self.routing = RoutingTable(self.paths, range(len(self.paths.host_of)))
        self.after_close: list[Callable[[], None]] = []
        self._world: OpenGroup | None = None
        self._routes: list[tuple[int, ...]] = [() for _ in self.paths.host_of]
        self._closing = threading.Lock()
        self._retired: list[JobState] = []  # Jobs that this one replaced, kept for their subgroups.
        self._closer: threading.Thread | None = None  # Closes this job once it is retired.
        self._is_replaced = False
        # Shared with the jobs that this one replaced. Only the newest raises them, as it closes.
        self._undelivered: list[errors.PeerError] = []
        self._healer: Healer | None = None
        self.engine = _make_engine(connections)
        try:
            _add_lanes(self.engine, connections)
            self._healer = _start_healer(self.engine, connections, settings.link_timeout)
            self.reroute(self.routing)
            self.engine.start()
            self.link_monitor = LinkMonitor(self, connections.remember_rates)
        except BaseException:
            self._close_engine()
            if connections.redialler:
                connections.redialler.close()
            raise
        shutdown.register(self.close)
        self.trace: TraceWriter | None = None
        if settings.trace:
            self._start_trace(settings.trace / f"job-{self.derive_key(b'trace')[:4].hex()}")

    @property
    def down_lanes(self) -> frozenset[LaneId]:
        """The lanes, anywhere in the job, whose own paths do not work at present."""
        return self._healer.down_lanes if self._healer else frozenset()

    def adopt(self, world: OpenGroup) -> None:
        """Take note of the newest group of all the ranks that go on."""
        self._world, self.routing = world, world.routing

    def derive_key(self, label: bytes) -> bytes:
        """Return a secret for one purpose, the same on every rank of this job and of no other."""
        return _derive_key(self._secret, label)

    def reroute(self, routing: RoutingTable) -> None:
        """Route control frames over the ranks and lanes that are left."""
        left = RoutingTable(
            self.paths, routing.ranks & self.routing.ranks, routing.lost | self.routing.lost
        )
        for rank in left.ranks:
            self._routes[rank] = left.route(self.rank, rank, data=False) or self._routes[rank]
        self.engine.set_routes(self._routes, left.can_relay)
        self._undelivered.clear()  # Recovery allows for them, as for the engine's own losses.
        if self._healer:
            self._healer.keep_to(left.ranks)

    def close(self, *, finish: bool = True, may_be_crashing: bool = True) -> None:
        """Leave the job, and free its threads, descriptors and shared memory.

        If `finish`, and unless the process is exiting after a crash, first wait for pending calls
        and their delivery, and relay while other ranks may need it. Raises `PeerError` or
        `TimeoutError` if data may have been lost. If `may_be_crashing`, pending calls get only a
        few seconds while an exception is being handled.
        """
        if self.engine.inherited or not self._closing.acquire(blocking=False):
            return
        try:
            for job in self._retired:
                job.close(finish=finish)
                job._join_closer()
            if self._world and finish and not shutdown.crashed():
                self._finish(self._world, may_be_crashing)
            elif self._world:
                self._leave(self._world, 0.0)
        finally:
            self.link_monitor.stop()
            self._close_engine()
            if self._world:
                self._world.close()
            self._world, self._retired = None, []
            shutdown.unregister(self.close)
            while self.after_close:
                self.after_close.pop(0)()

    def close_subgroup(self, group: OpenGroup, *, finish: bool) -> None:
        """Close a group that shares the job's connections. It waits and raises as `close` does."""
        if self.engine.inherited:
            return
        try:
            if finish and not shutdown.crashed():
                Delivery(self.engine, group, whole_job=False).finish_calls()
        finally:
            group.close()
        # With relays the closer also waits for the other ranks, which the caller must not.
        if self._closer and not self.routing.can_relay and self.engine.await_no_subgroups(0.0):
            self._join_closer()

    def retire(self, successor: "JobState", *, in_use: bool) -> None:
        """Close now, or if a subgroup is `in_use` on any rank, as soon as none needs this job."""
        successor._retired = [job for job in self._retired if job._world]
        self._retired = []
        successor._undelivered, self._is_replaced = self._undelivered, True
        if not in_use or (not self.routing.can_relay and self.engine.await_no_subgroups(0.0)):
            return self.close(may_be_crashing=False)
        successor._retired.append(self)
        closer = threading.Thread(target=self._close_when_unused, name="allsum closer", daemon=True)
        start_thread(closer, self.rank)
        self._closer = closer

    def _start_trace(self, folder: Path) -> None:
        stats = self.link_monitor.stats
        try:
            self.trace = TraceWriter(folder, self.engine, self.paths, self.rank, stats)
        except BaseException:
            self.close(finish=False)
            raise
        self.after_close.append(self.trace.stop)

    def _finish(self, world: OpenGroup, may_be_crashing: bool) -> None:
        delivery = Delivery(self.engine, world)
        delivery.finish_calls(may_be_crashing=may_be_crashing)
        fault = world.native.fault()
        if fault and fault.cause != "closed":
            self._leave(world, 0.0)
        else:
            self._deliver_before_bye(delivery)
            # A relay that has to leave early may still hold the messages of others.
            delivery.await_acknowledgement(all_bytes=self._leave(world, delivery.seconds_left))
        try:
            delivery.await_receipts()
        except errors.PeerError as error:
            self._undelivered.append(error)
        if self._undelivered and not self._is_replaced:
            raise self._undelivered[0]

    def _deliver_before_bye(self, delivery: Delivery) -> None:
        """No lane heals after a bye. Where ranks relay, none says it until all have finished."""
        if self._healer and not self.routing.can_relay:
            self._healer.close_groups_and_serve(delivery.seconds_left)
            delivery.await_acknowledgement(all_bytes=True)

    def _close_engine(self) -> None:
        self.engine.close()
        if self._healer:
            self._healer.join()

    def _leave(self, world: OpenGroup, timeout: float) -> bool:
        """Return whether the others no longer need this rank as a relay."""
        served = sorted(self.routing.ranks) if self.routing.can_relay else []
        return self.engine.leave(world.native.id, served, timeout)

    def _close_when_unused(self) -> None:
        self.engine.await_no_subgroups(math.inf)
        try:
            if world := self._world:
                self._deliver_before_bye(Delivery(self.engine, world))
                self.close(finish=self._leave(world, math.inf))
        except errors.Error as error:
            logging.getLogger("allsum").warning("allsum: %s", error)

    def _join_closer(self) -> None:
        if self._closer:
            self._closer.join()


def _make_engine(connections: Connections) -> _core.Engine:
    rank, paths = connections.rank, connections.paths
    in_flight = _bytes_in_flight(paths, rank, {peer for peer, _ in connections.lanes})
    remote = len(paths.ranks_on) > 1
    return _core.Engine(
        rank,
        len(paths.host_of),
        credit_bytes=_CREDIT_BYTES + int(min(2 * in_flight, 1 << 40)),
        io_threads=count_io_threads(
            paths, rank, connections.lanes, connections.budget, encrypted=bool(connections.tls)
        ),
        cores=connections.budget.cores,
        spin_s=0.0 if connections.crowded else _SPIN_S,
        yield_s=_YIELD_S,
        yields_within_s=_SHORT_CALL_S if connections.crowded and remote else math.inf,
    )


def _bytes_in_flight(paths: Paths, rank: int, peers: set[int]) -> float:
    """Return what a rank's links carry in two round trips. Less credit would leave them idle."""
    here, links = paths.host_of[rank], paths.network.links
    others = {paths.host_of[peer] for peer in peers} - {here}
    # A path may cross many switches. A long link elsewhere counts too, since peers relay.
    latencies = [path.latency for there in others for path in paths.between(here, there)]
    longest_s = max([*latencies, *(link.latency for link in links)], default=0.0)
    return sum(link.bandwidth for link in links if here in paths.ends(link)) * 4 * longest_s


def _derive_key(secret: bytes, label: bytes) -> bytes:
    return hmac.digest(secret, b"key " + label, "sha256")


def _connection_options(
    connections: Connections, lane: tuple[int, int], generation: int, tls: "Session | None"
) -> dict[str, Any]:
    """Choose the transport for one of a lane's connections, and its settings."""
    (peer, number), rank, paths = lane, connections.rank, connections.paths
    here, there, (least, most) = paths.host_of[rank], paths.host_of[peer], _BATCH_BYTES
    path = paths.between(here, there)[number] if here != there else None
    batch_bytes = path.bandwidth / path.streams * _BATCH_S if path else 0.0
    label = f"lane {min(rank, peer)} {max(rank, peer)} {number} {generation}"
    return {
        "transport": "tls" if tls else "tcp" if path else "shm",
        "batch_bytes": int(min(max(batch_bytes, least), most)),
        "first_end": rank < peer,
        "key": _derive_key(connections.secret, label.encode()),
        "tls": tls,
    }


def _start_healer(
    engine: _core.Engine, connections: Connections, link_timeout: float
) -> "Healer | None":
    if not connections.redialler:
        return None
    from allsum.runtime.transport.healer import Healer

    def hand_over(lane: tuple[int, int], generation: int, connection: "PeerSocket") -> None:
        options = _connection_options(connections, lane, generation, connection.tls)
        healing.resume(engine, lane, generation, socket=connection.detach(), **options)

    return Healer(engine, connections.paths, connections.redialler, hand_over, link_timeout)


def _add_lanes(engine: _core.Engine, connections: Connections) -> None:
    rank, paths = connections.rank, connections.paths
    here, (least, most) = paths.host_of[rank], _BATCH_BYTES
    local, machine = paths.ranks_on[here], None
    if connections.machine_memory is not None:
        machine = _core.MachineMemory(connections.machine_memory, len(local), local.index(rank))
    for lane, connection in sorted(connections.lanes.items()):
        (peer, number), path_class, in_flight = lane, None, 0.0
        if peer not in local:
            path = paths.between(here, paths.host_of[peer])[number]
            path_class = path.path_class
            in_flight = path.bandwidth * (2 * path.latency + _QUEUEING_S)
        engine.add_lane(
            socket=connection.detach(),
            hop=paths.hop(rank, peer, path_class),
            number=number,
            relay_window=_RELAY_WINDOW_BYTES + int(min(in_flight, 1 << 40)),
            machine=machine,
            local_peer=local.index(peer) if peer in local else 0,
            **_connection_options(connections, lane, 0, connections.tls.get(lane)),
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
            first_end=end == 0,
            key=b"",
        )
