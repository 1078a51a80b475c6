"""Brings a job's ranks from the rendezvous to a full set of authenticated connections."""

import asyncio
import contextlib
import functools
import hashlib
import hmac
import json
import secrets
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any, TypeVar

from allsum import _core, errors
from allsum.network import Network, load_network
from allsum.runtime import interfaces, rendezvous, sockets
from allsum.runtime.council import Council
from allsum.runtime.dialler import Dialler
from allsum.runtime.discovery.atlas import Atlas
from allsum.runtime.discovery.chart import chart
from allsum.runtime.interfaces import Interface
from allsum.runtime.job import Connections
from allsum.runtime.lanes import LaneFinder
from allsum.runtime.launchers import Invitation
from allsum.runtime.offers import Offer
from allsum.runtime.wiring import Wiring, fit_to_job
from allsum.runtime.wording import name_ranks
from allsum.settings import Settings

T = TypeVar("T")

_LOCAL_DIAL_S = 30.0
_DEATH_NOTICE_S = 0.5
# A live path connects within this, and a few of the job's longest round trips.
_GRACE_S, _GRACE_TRIPS = 0.15, 4


def connect(
    invitation: Invitation, network: Network | None, settings: Settings, timeout: float
) -> Connections:
    """Meet the other ranks, and connect to each neighbour over every path."""
    sockets.make_room_for(invitation.size)
    agenda = functools.partial(convene, network=network, settings=settings)
    return run_aside(rendezvous.meet(invitation, settings, timeout, agenda))


async def convene(council: Council, network: Network | None, settings: Settings) -> Connections:
    """Connect ranks that can talk already. With no `network` on rank 0, find it."""
    with contextlib.ExitStack() as listeners, contextlib.ExitStack() as on_failure:
        connections = await _Startup(council, settings, listeners, on_failure).run(network)
        on_failure.pop_all()
        return connections


def run_aside(work: Coroutine[Any, Any, T]) -> T:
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
        council: Council,
        settings: Settings,
        listeners: contextlib.ExitStack,
        on_failure: contextlib.ExitStack,
    ) -> None:
        self._council, self._settings, self._rank = council, settings, council.rank
        self._listeners, self._on_failure = listeners, on_failure
        self._servers: list[socket.socket] = []
        self._lanes: dict[tuple[int, int], socket.socket] = {}

    async def run(self, given: Network | None) -> Connections:
        self._cards = await self._council.gather(self._card(given))
        self._agree_on_mode()
        self._secret = hmac.digest(self._settings.token, self._cards[0]["nonce"].encode(), "sha256")
        self._machine_of = await self._council.gather(self._find_machine())
        network = self._agree_on_network(given)
        offers = await self._council.gather(asdict(self._offer(network)))
        self._offers = [Offer.read(offer) for offer in offers]
        await self._connect(network)
        memory = await self._share_memory()
        self._listeners.close()
        await self._council.gather(None, last=True)
        return Connections(
            self._rank,
            self._wiring,
            self._cards[0]["network"] is not None,
            self._lanes,
            memory,
            self._crowded(),
            self._devices(),
            self._offers[self._rank].address,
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
                    probe.settimeout(_LOCAL_DIAL_S)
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

    def _agree_on_network(self, given: Network | None) -> Network | None:
        """Rank 0's holds. Another rank may give the same one, or none. None is yet to be found."""
        first = self._cards[0]
        accepted = (None, first["digest"])
        if others := [
            rank for rank, card in enumerate(self._cards) if card["digest"] not in accepted
        ]:
            raise errors.InputError(
                f"{name_ranks(others)} and rank 0 were given different networks"
            )
        if first["network"] is None:
            return chart(self._machine_of) if len(set(self._machine_of)) == 1 else None
        network = fit_to_job(given or load_network(first["network"]), self._council.size)
        for machine in network.machines:
            if len({self._machine_of[rank] for rank in machine.ranks}) > 1:
                raise errors.InputError(
                    f"the network puts {name_ranks(machine.ranks)} on one machine, "
                    f"{machine.name!r}, but they run on several"
                )
        return network

    def _offer(self, network: Network | None) -> Offer:
        """Listen for lanes, as narrowly as will do, and say where."""
        if network and len(set(network.hosts[: len(network.ranks)])) == 1:
            return Offer()
        machine, ports = self._machine_of[self._rank], self._settings.ports
        needed = self._machine_of.count(machine) + (machine == 0)
        if len(set(self._machine_of)) == 1:
            return Offer(self._listen(sockets.listen_in_range(_on_loopback, ports, needed))[1])
        port = self._listen(sockets.listen_in_range(sockets.listen_everywhere, ports, needed))[1]
        address, trip_s = self._council.own_address(), self._council.round_trip_s()
        if machine != self._rank:
            return Offer(port, address, trip_s)
        usable = interfaces.list_interfaces(self._settings.interfaces)
        aliases = [each.address for each in interfaces.list_interfaces()]
        return Offer(port, address, trip_s, usable, self._settings.advertised, aliases)

    async def _connect(self, network: Network | None) -> None:
        grace_s = _GRACE_S + _GRACE_TRIPS * max(offer.round_trip_s for offer in self._offers)
        dialler = Dialler(self._council, self._secret, grace_s, self._settings.keep_bbr)
        async with dialler.serving(self._servers):
            agreed, atlas = await self._explore(dialler, network)
            self._wiring = Wiring(agreed)
            finder = LaneFinder(self._rank, self._wiring, self._machine_of, self._offers, atlas)
            lanes = finder.lanes([card["socket"] for card in self._cards])
            await dialler.establish(dict(lanes.values()), proved=network is None)
            for lane, (key, _) in lanes.items():
                self._lanes[lane] = self._on_failure.enter_context(dialler.take(key))

    async def _explore(
        self, dialler: Dialler, network: Network | None
    ) -> tuple[Network, Atlas | None]:
        """Look for paths if the network is unknown or names interfaces; measure if unknown."""
        apart = len(set(self._machine_of)) > 1
        if network and not (apart and any(any(link.interfaces) for link in network.links)):
            return network, None
        from allsum.runtime.discovery.measure import measure
        from allsum.runtime.discovery.scout import scout

        atlas = await scout(dialler, self._machine_of, self._offers)
        return network or await measure(dialler, atlas, self._settings), atlas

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


def _on_loopback(port: int) -> socket.socket:
    return sockets.listen(socket.AF_INET, ("127.0.0.1", port))
