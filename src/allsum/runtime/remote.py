"""The part of start-up that joins a job's hosts by TCP. A job on one host never imports it."""

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import asdict

from allsum.network import Network
from allsum.runtime import sockets
from allsum.runtime.council import Council
from allsum.runtime.dialler import Dialler
from allsum.runtime.discovery.atlas import Atlas
from allsum.runtime.interfaces import Interface, list_interfaces
from allsum.runtime.lanes import LaneFinder
from allsum.runtime.offers import Offer
from allsum.runtime.wiring import Wiring
from allsum.settings import Settings

# A live path connects within this, and a few of the job's longest round trips.
_GRACE_S, _GRACE_TRIPS = 0.15, 4


class Remote:
    """`machine_of` gives each rank's machine, as its first rank. `lanes` is by (peer, number)."""

    def __init__(self, council: Council, settings: Settings, machine_of: Sequence[int]) -> None:
        self._council, self._settings, self._rank = council, settings, council.rank
        self._machine_of, self._apart = machine_of, len(set(machine_of)) > 1
        self.lanes: dict[tuple[int, int], socket.socket] = {}
        self.address = council.own_address() if self._apart else None

    async def connect(
        self, network: Network | None, secret: bytes, on_failure: contextlib.ExitStack
    ) -> Wiring:
        """Make the lanes that the network calls for. With no `network`, find it first."""
        with self._listen() as server:
            own = asdict(self._offer(server.getsockname()[1]))
            offers = [Offer.read(offer) for offer in await self._council.gather(own)]
            grace_s = _GRACE_S + _GRACE_TRIPS * max(offer.round_trip_s for offer in offers)
            dialler = Dialler(self._council, secret, grace_s, self._settings.keep_bbr)
            async with dialler.serving(server):
                agreed, atlas = await self._explore(dialler, network, offers)
                wiring = Wiring(agreed)
                lanes = LaneFinder(self._rank, wiring, self._machine_of, offers, atlas).lanes()
                await dialler.establish(dict(lanes.values()), proved=network is None)
                for lane, (key, _) in lanes.items():
                    self.lanes[lane] = on_failure.enter_context(dialler.take(key))
        return wiring

    def devices(self) -> tuple[Interface, ...]:
        """Return what the lanes to other machines leave by."""
        used = {
            connection.getsockname()[0].removeprefix("::ffff:")
            for (peer, _), connection in self.lanes.items()
            if self._machine_of[peer] != self._machine_of[self._rank]
        }
        return tuple(each for each in list_interfaces() if each.address in used) if used else ()

    def _listen(self) -> socket.socket:
        """Listen as narrowly as will do."""
        machine = self._machine_of[self._rank]
        needed = self._machine_of.count(machine) + (machine == 0)
        listen_at = sockets.listen_everywhere if self._apart else _on_loopback
        return sockets.listen_in_range(listen_at, self._settings.ports, needed)

    def _offer(self, port: int) -> Offer:
        if not self._apart:
            return Offer(port)
        trip_s = self._council.round_trip_s()
        if self._machine_of[self._rank] != self._rank:
            return Offer(port, self.address, trip_s)
        usable = list_interfaces(self._settings.interfaces)
        aliases = [each.address for each in list_interfaces()]
        return Offer(port, self.address, trip_s, usable, self._settings.advertised, aliases)

    async def _explore(
        self, dialler: Dialler, network: Network | None, offers: Sequence[Offer]
    ) -> tuple[Network, Atlas | None]:
        """Look for paths if the network is unknown or names interfaces; measure if unknown."""
        if network and not (self._apart and any(any(link.interfaces) for link in network.links)):
            return network, None
        from allsum.runtime.discovery.measure import measure
        from allsum.runtime.discovery.scout import scout

        atlas = await scout(dialler, self._machine_of, offers)
        return network or await measure(dialler, atlas, self._settings), atlas


def _on_loopback(port: int) -> socket.socket:
    return sockets.listen(socket.AF_INET, ("127.0.0.1", port))
