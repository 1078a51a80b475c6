"""Finds every pair of interfaces over which two machines can shake hands."""

import contextlib
import ipaddress
import logging
import math
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, product
from typing import Any, NamedTuple

from allsum.network.components import components
from allsum.runtime import system
from allsum.runtime.discovery.kernel_routes import find_exit
from allsum.runtime.discovery.mtu import try_full_packets
from allsum.runtime.discovery.path_table import PathTable, Trail
from allsum.runtime.fault_messages import name_ranks
from allsum.runtime.transport import sockets
from allsum.runtime.transport.connector import (
    PATIENCE_S,
    Connector,
    Dial,
    Failure,
    Key,
    unreachable,
)
from allsum.runtime.transport.interfaces import Interface
from allsum.runtime.transport.listen_info import ListenInfo
from allsum.runtime.transport.tcp import TcpInfo

_FIRST_NUMBER = 1 << 31  # Above those of `Connector.establish`.
# Each container on a machine adds a bare device. Linux remembers 1024 neighbours by default.
_MAX_BARE_DEVICES, _MAX_BARE_DIALS = 8, 1024
_RETRY_S = 1.5  # Outlasts TCP's first retransmission.
_HANDSHAKE_S = 3.0
_HANDSHAKE_S_PER_RANK = 0.2

_log = logging.getLogger("allsum")


class _Lead(NamedTuple):
    """A dial worth trying. `near` is the device that it leaves by, `far` holds its target."""

    peer: int
    dial: Dial
    near: str
    far: str
    rides: bool  # Its first router is another machine of the job, which can relay instead.


async def scout(
    connector: Connector, machine_of: Sequence[int], offers: Sequence[ListenInfo]
) -> PathTable:
    """Every rank calls it. Raises `PeerError` on all if some machines cannot reach the others."""
    return await _Scout(connector, machine_of, offers).run()


class _Scout:
    def __init__(
        self, connector: Connector, machine_of: Sequence[int], offers: Sequence[ListenInfo]
    ):
        self._connector, self._oob, self._rank = connector, connector.oob, connector.oob.rank
        self._machine_of, self._offers = machine_of, offers
        self._machines = sorted(set(machine_of))
        self._owners: dict[str, set[int]] = defaultdict(set)
        for machine in self._machines:
            for address in offers[machine].aliases:
                self._owners[address].add(machine)
        self._numbers = count(_FIRST_NUMBER, 2)
        self._sockets: dict[Key, socket.socket] = {}
        self._dialled: dict[Key, _Lead] = {}
        self._proved: set[tuple[int, str, str]] = set()  # Peers and pairs of devices.
        self._failures: list[Failure] = []
        self._silent: list[_Lead] = []
        self._warned: set[str] = set()  # Devices.
        self._trails: list[Trail] = []  # All of them, on rank 0.

    async def run(self) -> PathTable:
        peers = [
            peer for peer in self._machines if self._rank in self._machines and peer != self._rank
        ]
        leads = [lead for peer in peers for lead in self._leads(peer)]
        own = [lead for lead in leads if not lead.rides]
        # The lower rank tries only what the higher has not got through on.
        await self._try([lead for lead in own if lead.peer < self._rank], self._connector.grace_s)
        await self._try([lead for lead in own if lead.peer > self._rank], self._connector.grace_s)
        verdict = await self._review()
        if verdict["cut off"]:
            await self._try([*self._silent, *(each for each in leads if each.rides)], PATIENCE_S)
            verdict = await self._review(riders=True)
        elif verdict["patchy"]:
            gaps = {tuple(gap) for gap in verdict["gaps"]}
            expected = [each for each in self._silent if (each.peer, each.near, each.far) in gaps]
            await self._try(expected, _RETRY_S + self._connector.grace_s)
            verdict = await self._review()
        if cut_off := verdict["cut off"]:
            raise await self._explain(cut_off)
        atlas = PathTable(
            self._rank, self._machine_of, self._offers, verdict["trails"], self._trails
        )
        for trail in atlas.own if self._rank in self._machines else ():
            peer = trail.other(self._rank)
            connection = self._sockets.pop((peer, trail.number))
            self._connector.connections[atlas.key(peer, trail, 0)] = connection
        return atlas

    def _leads(self, peer: int) -> Iterator[_Lead]:
        own, theirs = self._offers[self._rank], self._offers[peer]
        targets = [*theirs.routable, *(Interface("", each, 0) for each in theirs.advertised)]
        routed = [lead for target in targets for lead in self._routed_leads(peer, target)]
        on_link = {lead.near for lead, gateway in routed if not gateway}
        for lead, gateway in routed:
            # Another address of the peer, through the peer itself, is the same cable again.
            if lead.near not in on_link or self._owners.get(gateway) != {peer}:
                yield lead
        most = min(_MAX_BARE_DEVICES, math.isqrt(_MAX_BARE_DIALS // len(self._machines)) or 1)
        for near, far in product(own.bare[:most], theirs.bare[:most]):
            dial = Dial(far.address, theirs.port, near.address, near.device)
            yield _Lead(peer, dial, near.device, far.device, rides=False)

    def _routed_leads(self, peer: int, target: Interface) -> Iterator[tuple[_Lead, str]]:
        """Yield a lead, with its gateway, for each device that has a route to the target."""
        port, usual = self._offers[peer].port, ""
        try:
            usual = find_exit(target.address).source
        except OSError as error:
            system.raise_if_exhausted(error)
            text = f"{Dial(target.address, port)}: {error.strerror or error}"
            self._failures.append(Failure(self._rank, peer, 0, text, silent=False))
            if self._rank in self._owners.get(target.address, ()):
                return
        version = ipaddress.ip_address(target.address).version
        devices = set()
        for own in sorted(self._offers[self._rank].routable, key=lambda i: i.address != usual):
            if ipaddress.ip_address(own.address).version != version:
                continue
            try:
                way = find_exit(target.address, own.address)
            except OSError as error:
                system.raise_if_exhausted(error)
                continue
            if way.device not in devices and (own.address == usual or own.device == way.device):
                devices.add(way.device)
                dial, rides = (
                    Dial(target.address, port, own.address),
                    self._rides(way.gateway, peer),
                )
                yield _Lead(peer, dial, way.device, target.device, rides), way.gateway

    def _rides(self, gateway: str, peer: int) -> bool:
        owners = self._owners.get(gateway, set())
        return len(owners) == 1 and peer not in owners

    async def _try(self, leads: Sequence[_Lead], patience_s: float) -> None:
        """Dial the leads that might add a path, and take in what others have dialled."""
        # Odd numbers are the lower rank's, so that the two never choose the same.
        fresh = {
            (lead.peer, next(self._numbers) + (self._rank < lead.peer)): lead
            for lead in leads
            if (lead.peer, lead.near, lead.far) not in self._proved
        }
        made, failures = await self._connector.attempt(
            {key: lead.dial for key, lead in fresh.items()},
            patience_s,
            _HANDSHAKE_S + patience_s + _HANDSHAKE_S_PER_RANK * self._oob.size,
        )
        devices = {key: fresh[key].near for key in made}
        padding, lost = await self._try_packets(made, devices, patience_s)
        made = {key: each for key, each in made.items() if key not in lost}
        failures += lost.values()
        self._failures += failures
        self._silent += [fresh[each.target, each.number] for each in failures if each.silent]
        self._sockets |= made
        self._dialled |= {key: fresh[key] for key in made}
        self._proved |= {(key[0], fresh[key].near, fresh[key].far) for key in made}
        news = [(key[0], [key[1], fresh[key].far, fresh[key].near, padding[key]]) for key in made]
        await self._answer(await self._oob.deliver(news), patience_s)

    async def _answer(self, news: Sequence[Any], patience_s: float) -> None:
        """Take in what others have dialled. Full packets may be lost in one direction only."""
        arrived, devices = {}, {}
        for peer, (number, near, far, spare) in news:
            key = peer, number
            arrived[key] = self._sockets[key] = await self._connector.collect(key)
            devices[key] = near
            self._proved.add((peer, near, far))
            await self._skip(key, spare)
        padding, lost = await self._try_packets(arrived, devices, patience_s)
        self._failures += lost.values()
        for key in lost:
            del self._sockets[key]  # With one end missing, it makes no trail.
        answers = [(key[0], [key[1], padding[key]]) for key in arrived if key not in lost]
        for peer, (number, spare) in await self._oob.deliver(answers):
            await self._skip((peer, number), spare)

    async def _skip(self, key: Key, count: int) -> None:
        with contextlib.suppress(OSError, EOFError):  # A death is reported at the next meeting.
            await sockets.receive_exactly(self._sockets[key], count)

    async def _try_packets(
        self, made: Mapping[Key, socket.socket], devices: Mapping[Key, str], patience_s: float
    ) -> tuple[dict[Key, int], dict[Key, Failure]]:
        """Return how many bytes each peer has to skip, and the failures."""
        padding, lost = await try_full_packets(made, devices, _RETRY_S + patience_s)
        return padding, {key: self._give_up(key, devices[key], made[key]) for key in lost}

    def _give_up(self, key: Key, device: str, connection: socket.socket) -> Failure:
        size = TcpInfo.of(connection).segment_bytes
        text = f"by {device}, small packets pass, but {size} bytes are lost; is an MTU too large?"
        if device not in self._warned:
            self._warned.add(device)
            _log.warning("allsum: rank %d to rank %d: %s", self._rank, key[0], text)
        return Failure(self._rank, *key, text, silent=True)

    async def _review(self, riders: bool = False) -> Any:
        """Have rank 0 pair the ends up, and say what is still missing."""
        ends = [[*key, *end] for key in self._sockets if (end := self._describe(key))]

        def decide(reports: list[Any]) -> list[Any]:
            self._trails = _pair_up(reports, riders)
            groups = components(self._machines, [(t.connector, t.acceptor) for t in self._trails])
            largest = max(map(set, groups), key=len)
            cut_off = [r for r, machine in enumerate(self._machine_of) if machine not in largest]
            gaps, touching = _gaps(self._trails), defaultdict(list)
            for trail in self._trails:
                touching[trail.connector].append(trail)
                touching[trail.acceptor].append(trail)
            shared = {"cut off": cut_off, "patchy": bool(gaps)}
            return [
                shared | {"gaps": gaps.get(rank, []), "trails": touching[machine]}
                for rank, machine in enumerate(self._machine_of)
            ]

        return await self._oob.gather_scatter(ends, decide)

    def _describe(self, key: Key) -> tuple[str, bool, float, Dial | None] | None:
        """Return our device, whether the path rides, the round trip, and our dial if any."""
        connection = self._sockets[key]
        trip_s = TcpInfo.of(connection).round_trip_s
        if lead := self._dialled.get(key):
            return lead.near, lead.rides, trip_s, lead.dial
        try:
            own, (theirs, *rest) = connection.getsockname()[0], connection.getpeername()
            if scope := rest[2:] and rest[2]:
                return socket.if_indextoname(scope), False, trip_s, None
            way = find_exit(theirs.removeprefix("::ffff:"), own.removeprefix("::ffff:"))
        except OSError as error:
            system.raise_if_exhausted(error)
            return None
        return way.device, self._rides(way.gateway, key[0]), trip_s, None

    async def _explain(self, cut_off: list[int]) -> Exception:
        apart = self._rank in cut_off
        own = [each for each in self._failures if (each.target in cut_off) != apart]
        for peer in self._machines if self._rank in self._machines else ():
            if (peer in cut_off) != apart and all(each.target != peer for each in own):
                text = "none of this machine's interfaces can reach an address that it published"
                own.append(Failure(self._rank, peer, 0, text, silent=False))
        failures = [Failure(*each) for some in await self._oob.gather(own) for each in some]
        headline = f"no path joins {name_ranks(cut_off)} and the other ranks"
        return unreachable(headline, failures, cut_off)


def _pair_up(reports: Sequence[Any], riders: bool) -> list[Trail]:
    """Return one trail for each pair of devices: IPv4 if that works, and then the first dialled."""
    ends = {(rank, end[0], end[1]): end[2:] for rank, own in enumerate(reports) for end in own}
    trails = []
    for (rank, peer, number), (near, rides, trip_s, dial) in ends.items():
        if dial and (peer, rank, number) in ends:
            far, rides_back, trip_back_s, _ = ends[peer, rank, number]
            if riders or not (rides or rides_back):
                target, _, source, device = dial
                trip_s = min(trip_s, trip_back_s)
                trails.append(Trail(rank, peer, number, near, far, source, target, device, trip_s))
    best: dict[frozenset[tuple[int, str]], Trail] = {}
    for trail in sorted(trails, key=lambda each: (":" in each.target, each.number)):
        best.setdefault(frozenset(trail.ports), trail)
    return list(best.values())


def _gaps(trails: Sequence[Trail]) -> dict[int, list[tuple[int, str, str]]]:
    """Return, by machine, the pairs of devices that reach the same others but not each other."""
    joined = {frozenset(trail.ports) for trail in trails}
    ports = sorted({port for trail in trails for port in trail.ports})
    gaps = defaultdict(list)
    for group in components(ports, [trail.ports for trail in trails]):
        for near, far in product(group, group):
            if near[0] != far[0] and frozenset((near, far)) not in joined:
                gaps[near[0]].append((far[0], near[1], far[1]))
    return gaps
