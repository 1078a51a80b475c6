"""Brings a job's ranks from the rendezvous to a full set of authenticated connections."""

import contextlib
import functools
import hashlib
import hmac
import json
import os
import socket
from dataclasses import replace
from typing import Any

from allsum import errors
from allsum.network import Network
from allsum.runtime import system
from allsum.runtime.bootstrap import rendezvous
from allsum.runtime.bootstrap.event_loop import run_to_end
from allsum.runtime.bootstrap.launchers import LaunchInfo
from allsum.runtime.discovery.to_network import chart
from allsum.runtime.fault_messages import name_ranks
from allsum.runtime.job import Connections
from allsum.runtime.routing.paths import Paths, fit_to_job
from allsum.runtime.transport import local_peers, sockets
from allsum.runtime.transport.out_of_band import OutOfBand
from allsum.settings import Settings


def connect(
    launch: LaunchInfo, network: Network | None, settings: Settings, timeout: float
) -> Connections:
    """Meet the other ranks, and connect to each neighbour over every path."""
    sockets.make_room_for(launch.size)
    agenda = functools.partial(convene, network=network, settings=settings)
    return run_to_end(rendezvous.meet(launch, settings, timeout, agenda))


async def convene(oob: OutOfBand, network: Network | None, settings: Settings) -> Connections:
    """Connect ranks that can talk already. With no `network` on rank 0, find it."""
    with contextlib.ExitStack() as on_failure:
        connections = await _Startup(oob, settings).run(network, on_failure)
        on_failure.pop_all()
        return connections


class _Startup:
    def __init__(self, oob: OutOfBand, settings: Settings) -> None:
        self._oob, self._settings, self._rank = oob, settings, oob.rank

    async def run(self, given: Network | None, on_failure: contextlib.ExitStack) -> Connections:
        nearby = local_peers.LocalPeers(self._rank, self._oob.size, self._oob.fail)
        with contextlib.closing(nearby):
            self._cards = await self._oob.gather(self._card(given, nearby.name))
            self._agree_on_mode()
            secret = hmac.digest(self._settings.token, self._cards[0]["nonce"].encode(), "sha256")
            self._machine_of = await self._oob.gather(await self._find_machine(nearby, secret))
            network = self._agree_on_network(given)
            mates = await nearby.take(self._mates(network))
        for connection in mates.values():
            on_failure.enter_context(connection)
        memory = await self._share_memory(mates, on_failure)
        found = await self._connect(network, secret, on_failure)
        await self._oob.gather(None, last=True)
        return replace(
            found,
            lanes=found.lanes | {(peer, 0): connection for peer, connection in mates.items()},
            machine_memory=memory,
            crowded=self._crowded(),
            secret=secret,
        )

    def _card(self, given: Network | None, socket_name: str) -> dict[str, Any]:
        document = given.to_dict() if given else None
        card = {
            "socket": socket_name,
            "kernel": system.kernel_id(),
            "reproducible": self._settings.reproducible,
            "cores": f"{sum(1 << core for core in system.usable_cores()):x}",
            "digest": document and hashlib.sha256(json.dumps(document).encode()).hexdigest(),
        }
        return card if self._rank else card | {"network": document, "nonce": os.urandom(32).hex()}

    async def _find_machine(self, nearby: local_peers.LocalPeers, secret: bytes) -> int:
        kernel, lower = self._cards[self._rank]["kernel"], enumerate(self._cards[: self._rank])
        names = {rank: card["socket"] for rank, card in lower if card["kernel"] == kernel}
        return await nearby.visit(secret, names)

    def _mates(self, network: Network | None) -> list[int]:
        """Return the other ranks of our host. A network may put a machine's ranks apart."""
        host_of = network.hosts if network else self._machine_of
        others = (rank for rank in range(self._oob.size) if rank != self._rank)
        return [rank for rank in others if host_of[rank] == host_of[self._rank]]

    def _crowded(self) -> bool:
        kernel = self._cards[self._rank]["kernel"]
        rivals = [card for card in self._cards if card["kernel"] == kernel]
        cores = 0
        for card in rivals:
            cores |= int(card["cores"], 16)
        return len(rivals) > min(cores.bit_count(), system.core_quota())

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
        from allsum.network import load_network

        network = fit_to_job(given or load_network(first["network"]), self._oob.size)
        for machine in network.machines:
            if len({self._machine_of[rank] for rank in machine.ranks}) > 1:
                raise errors.InputError(
                    f"the network puts {name_ranks(machine.ranks)} on one machine, "
                    f"{machine.name!r}, but they run on several"
                )
        return network

    async def _share_memory(
        self, mates: dict[int, socket.socket], on_failure: contextlib.ExitStack
    ) -> int | None:
        if not mates:
            return None
        memory = await local_peers.share_memory(self._rank, mates)
        on_failure.callback(os.close, memory)
        return memory

    async def _connect(
        self, network: Network | None, secret: bytes, on_failure: contextlib.ExitStack
    ) -> Connections:
        """Return the connections to other hosts."""
        given = self._cards[0]["network"] is not None
        if network and len(set(network.hosts[: len(network.ranks)])) == 1:
            return Connections(self._rank, Paths(network), given)
        from allsum.runtime.bootstrap.remote import Remote

        remote = Remote(self._oob, self._settings, self._machine_of)
        paths = await remote.connect(network, secret, on_failure)
        return Connections(
            self._rank,
            paths,
            given,
            remote.lanes,
            devices=remote.devices(),
            address=remote.address,
        )
