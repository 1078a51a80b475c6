"""Brings a job's ranks from the rendezvous to a full set of authenticated connections."""

import asyncio
import contextlib
import hashlib
import hmac
import json
import logging
import resource
import secrets
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from allsum import _core, errors
from allsum.network import Network, load_network
from allsum.runtime import interfaces, rendezvous, sockets
from allsum.runtime.addresses import match_links
from allsum.runtime.handshake import Claim, StrangerError
from allsum.runtime.interfaces import Interface
from allsum.runtime.job import ASSUMED_BANDWIDTH, Connections
from allsum.runtime.launchers import Invitation
from allsum.runtime.wiring import Wiring, fit_to_job, one_switch
from allsum.runtime.wording import name_ranks
from allsum.settings import Settings

T = TypeVar("T")

_DIAL_S = 30.0
_DEATH_NOTICE_S = 0.5
_SPARE_FILES = 256

_log = logging.getLogger("allsum")


def connect(
    invitation: Invitation, network: Network | None, settings: Settings, timeout: float
) -> Connections:
    """Meet the other ranks, and connect to each neighbour over every path."""

    async def agenda(meeting: rendezvous.Meeting) -> Connections:
        with contextlib.ExitStack() as listeners, contextlib.ExitStack() as on_failure:
            connections = await _Startup(meeting, settings, listeners, on_failure).run(network)
            on_failure.pop_all()
            return connections

    _make_room_for(invitation.size)
    return _run_aside(rendezvous.meet(invitation, settings, timeout, agenda))


def _run_aside(work: Coroutine[Any, Any, T]) -> T:
    """Run on a thread of its own: the caller's may have an event loop, and must feel Ctrl-C."""
    outcome: Future[T] = Future()
    loop = asyncio.SelectorEventLoop()
    task = loop.create_task(work)

    def serve() -> None:
        try:
            outcome.set_result(loop.run_until_complete(task))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            loop.close()

    thread = threading.Thread(target=serve, name="allsum start-up", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            thread.join(0.1)
    except BaseException:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)
        with contextlib.suppress(TimeoutError):
            outcome.exception(0.3)
        raise
    return outcome.result()


class _Startup:
    def __init__(
        self,
        meeting: rendezvous.Meeting,
        settings: Settings,
        listeners: contextlib.ExitStack,
        on_failure: contextlib.ExitStack,
    ) -> None:
        self._meeting, self._settings, self._rank = meeting, settings, meeting.rank
        self._listeners, self._on_failure = listeners, on_failure
        self._servers: list[socket.socket] = []
        self._lanes: dict[tuple[int, int], socket.socket] = {}

    async def run(self, given: Network | None) -> Connections:
        self._cards = await self._meeting.gather(self._card(given))
        self._agree_on_mode()
        self._secret = hmac.digest(self._settings.token, self._cards[0]["nonce"].encode(), "sha256")
        self._machine_of = await self._meeting.gather(self._find_machine())
        self._given = self._cards[0]["network"] is not None
        self._wiring = Wiring(self._agree_on_network(given))
        self._offers = await self._meeting.gather(self._offer())
        await self._connect()
        memory = await self._share_memory()
        self._listeners.close()
        await self._meeting.gather(None, last=True)
        return Connections(
            self._rank,
            self._wiring,
            self._given,
            self._lanes,
            memory,
            self._crowded(),
            self._devices(),
            self._secret,
        )

    def _devices(self) -> tuple[Interface, ...]:
        used = {
            connection.getsockname()[0].removeprefix("::ffff:")
            for (peer, _), connection in self._lanes.items()
            if self._machine_of[peer] != self._machine_of[self._rank]
        }
        own = interfaces.list_interfaces() if used else []
        return tuple(each for each in own if each.address in used)

    def _listen(self, server: socket.socket) -> Any:
        self._servers.append(self._listeners.enter_context(server))
        return server.getsockname()

    def _card(self, given: Network | None) -> dict[str, Any]:
        name = "allsum-" + secrets.token_hex(16)
        self._listen(
            sockets.listen(socket.AF_UNIX, sockets.local_address(name), socket.SOCK_SEQPACKET)
        )
        document = given.to_dict() if given else None
        card = {
            "socket": name,
            "kernel": interfaces.kernel_id(),
            "reproducible": self._settings.reproducible,
            "cores": f"{interfaces.core_mask():x}",
            "digest": document and hashlib.sha256(json.dumps(document).encode()).hexdigest(),
        }
        return (
            card | {"network": document, "nonce": secrets.token_hex(32)}
            if self._rank == 0
            else card
        )

    def _find_machine(self) -> int:
        """Return the first rank whose local socket we reach. Host names and boot ids can lie."""
        kernel = self._cards[self._rank]["kernel"]
        for rank, card in enumerate(self._cards[: self._rank]):
            if card["kernel"] == kernel:
                with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
                    probe.settimeout(_DIAL_S)
                    if probe.connect_ex(sockets.local_address(card["socket"])) == 0:
                        return rank
        return self._rank

    def _crowded(self) -> bool:
        kernel = self._cards[self._rank]["kernel"]
        rivals = [card for card in self._cards if card["kernel"] == kernel]
        cores = 0
        for card in rivals:
            cores |= int(card["cores"], 16)
        return len(rivals) > min(cores.bit_count(), interfaces.core_quota())

    def _agree_on_mode(self) -> None:
        fixed = [rank for rank, card in enumerate(self._cards) if card["reproducible"]]
        if 0 < len(fixed) < len(self._cards):
            raise errors.InputError(
                f"ALLSUM_REPRODUCIBLE is set on {name_ranks(fixed)} only; set it on all or on none"
            )

    def _agree_on_network(self, given: Network | None) -> Network:
        """Rank 0's network holds. Another rank may give the same one, or none."""
        first = self._cards[0]
        accepted = (None, first["digest"])
        if others := [
            rank for rank, card in enumerate(self._cards) if card["digest"] not in accepted
        ]:
            raise errors.InputError(
                f"{name_ranks(others)} and rank 0 were given different networks"
            )
        if not self._given:
            return one_switch(self._machine_of, ASSUMED_BANDWIDTH)
        network = fit_to_job(given or load_network(first["network"]), self._meeting.size)
        for machine in network.machines:
            if len({self._machine_of[rank] for rank in machine.ranks}) > 1:
                raise errors.InputError(
                    f"the network puts {name_ranks(machine.ranks)} on one machine, "
                    f"{machine.name!r}, but they run on several"
                )
        return network

    def _offer(self) -> dict[str, Any]:
        """Listen for lanes, as narrowly as will do, and say where."""
        if len(self._wiring.ranks_on) == 1:
            return {}
        if len(set(self._machine_of)) == 1:
            return {"port": self._listen(sockets.listen(socket.AF_INET, ("127.0.0.1", 0)))[1]}
        offer = {
            "port": self._listen(sockets.listen_everywhere())[1],
            "address": self._meeting.own_address(),
        }
        if self._machine_of[self._rank] == self._rank:
            offer["interfaces"] = interfaces.list_interfaces(self._settings.interfaces)
        return offer

    def _wanted_lanes(self) -> list[tuple[int, int]]:
        """Return (peer, number) for each. The higher rank dials."""
        host_of = self._wiring.host_of
        here = host_of[self._rank]
        return [
            (peer, number)
            for peer, there in enumerate(host_of)
            if peer != self._rank
            for number in range(1 if there == here else len(self._wiring.paths(here, there)))
        ]

    async def _connect(self) -> None:
        wanted = self._wanted_lanes()
        _make_room_for(len(wanted))
        found = {
            machine: [Interface(*each) for each in self._offers[machine].get("interfaces", ())]
            for machine in set(self._machine_of)
        }
        restricted = self._given or self._settings.interfaces
        self._matched = match_links(self._wiring, self._machine_of, found) if restricted else {}
        awaited = {lane for lane in wanted if lane[0] > self._rank}
        complete = asyncio.Event()

        def admit(claim: Claim, connection: socket.socket) -> None:
            lane = claim.source, claim.lane
            if claim.target != self._rank or lane not in awaited:
                return connection.close()
            self._lanes[lane] = self._on_failure.enter_context(connection)
            awaited.remove(lane)
            if not awaited:
                complete.set()

        doors = [
            asyncio.create_task(sockets.accept(server, self._secret, len(awaited), admit))
            for server in self._servers
        ]
        work = [asyncio.create_task(self._dial(*lane)) for lane in wanted if lane[0] < self._rank]
        if awaited:
            work.append(asyncio.create_task(complete.wait()))  # type: ignore[arg-type]
        try:
            finished = asyncio.gather(*work)
            ends: list[asyncio.Future[Any]] = [finished, *doors]
            for ended in (await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        finally:
            await sockets.cancel(finished, *work, *doors)

    async def _dial(self, peer: int, number: int) -> None:
        address: Any = "a local socket"
        try:
            connection, address = self._prepare(peer, number)
            async with asyncio.timeout(_DIAL_S):
                await sockets.dial(
                    connection, address, self._secret, Claim(self._rank, peer, number)
                )
        except (OSError, EOFError, StrangerError) as error:
            # If the peer has died, rank 0 is about to say so, and that is the better message.
            await asyncio.sleep(_DEATH_NOTICE_S)
            where = (
                f"{address[0]} port {address[1]}"
                if isinstance(address, tuple)
                else "a local socket"
            )
            raise errors.PeerError(
                f"rank {self._rank} cannot connect to rank {peer} at {where}: "
                f"{str(error) or 'no answer'}",
                [self._rank, peer],
            ) from error
        self._lanes[peer, number] = self._on_failure.enter_context(connection)

    def _prepare(self, peer: int, number: int) -> tuple[socket.socket, Any]:
        """Return a socket bound to its end of the path, and the address of the other end."""
        here, there = self._wiring.host_of[self._rank], self._wiring.host_of[peer]
        if here == there:
            address = sockets.local_address(self._cards[peer]["socket"])
            return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), address
        port = self._offers[peer]["port"]
        if self._machine_of[peer] == self._machine_of[self._rank]:
            return socket.socket(), ("127.0.0.1", port)
        path = self._wiring.paths(here, there)[number]
        near, far = self._matched.get((path.near, here)), self._matched.get((path.far, there))
        if near is None or far is None:
            if path.near == path.far:
                _log.warning(
                    "allsum: ranks %d and %d share no subnet for links[%d]; it will be routed",
                    *(peer, self._rank, path.near),
                )
            host = self._routed_address(peer)
            return socket.socket(sockets.family_of(host)), (host, port)
        connection = socket.socket(sockets.family_of(near.address))
        connection.bind((near.address, 0))
        with contextlib.suppress(OSError):  # Kernels before 5.7 allow it to root only.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, near.device.encode())
        return connection, (far.address, port)

    def _routed_address(self, peer: int) -> str:
        """Return the address by which the peer's machine came to the rendezvous."""
        for offer, machine in zip(self._offers, self._machine_of, strict=True):
            if machine == self._machine_of[peer] and offer["address"]:
                return str(offer["address"])
        raise ConnectionError("its machine has shown no address but loopback")

    async def _share_memory(self) -> int | None:
        """Return the memory that this machine's ranks share, if it has several."""
        first, *rest = self._wiring.ranks_on[self._wiring.host_of[self._rank]]
        if not rest:
            return None
        if self._rank == first:
            memory = _core.create_machine_memory(len(rest) + 1)
            self._on_failure.callback(socket.close, memory)
            for peer in rest:
                with contextlib.suppress(ConnectionError):  # Rank 0 reports deaths.
                    socket.send_fds(self._lanes[peer, 0], [b"m"], [memory], socket.MSG_NOSIGNAL)
            return memory
        await sockets.readable(self._lanes[first, 0])
        received: list[int] = []
        with contextlib.suppress(ConnectionError):
            received = socket.recv_fds(self._lanes[first, 0], 1, 1)[1]
        if not received:
            await asyncio.sleep(_DEATH_NOTICE_S)
            raise errors.PeerError(f"rank {first} died during start-up", [first])
        self._on_failure.callback(socket.close, received[0])
        return received[0]


def _make_room_for(lanes: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and lanes > hard:
        raise errors.InputError(
            f"a rank needs {lanes} connections, but may open {hard} files; raise `ulimit -Hn`"
        )
    if soft != resource.RLIM_INFINITY and lanes + _SPARE_FILES > soft // 2:
        wanted = soft + lanes + _SPARE_FILES
        resource.setrlimit(
            resource.RLIMIT_NOFILE,
            (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard),
        )
