"""Says which addresses each of a rank's lanes joins."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from allsum.runtime.discovery.path_table import PathTable, Trail
from allsum.runtime.routing.paths import Path, Paths
from allsum.runtime.transport.addresses import match_links
from allsum.runtime.transport.connector import ConnectRequest, Dial, Key
from allsum.runtime.transport.interfaces import Interface
from allsum.runtime.transport.listen_info import ListenInfo

_FIRST_NUMBER = 1 << 28  # Above those of the atlas.

_log = logging.getLogger("allsum")


class LaneFinder:
    """A lane takes the proved path between the interfaces that its links name, if there is one.

    Otherwise it takes a subnet that its links share, and failing that whatever the routers choose.
    """

    def __init__(
        self,
        rank: int,
        paths: Paths,
        machine_of: Sequence[int],
        offers: Sequence[ListenInfo],
        atlas: PathTable | None,
    ) -> None:
        self._rank, self._paths, self._here = rank, paths, paths.host_of[rank]
        self._machine_of, self._offers, self._atlas = machine_of, offers, atlas

    def lanes(self) -> dict[tuple[int, int], tuple[Key, ConnectRequest]]:
        """Return the connection for each (peer, number) on another host."""
        found = {}
        for peer, there in enumerate(self._paths.host_of):
            first = self._rank > peer
            if there == self._here:
                continue
            copies: Counter[Trail] = Counter()
            for number, path in enumerate(self._paths.between(self._here, there)):
                if self._atlas and (trail := self._trail(self._atlas, peer, path)):
                    key = self._atlas.key(peer, trail, copies[trail])
                    found[peer, number] = key, self._atlas.wish(peer, trail)
                    copies[trail] += 1
                else:
                    wish = ConnectRequest(self._dial(peer, path), first)
                    found[peer, number] = (peer, _FIRST_NUMBER + number), wish
        return found

    def _trail(self, atlas: PathTable, peer: int, path: Path) -> Trail | None:
        near = self._paths.interface(path.near, self._here)
        return atlas.find(peer, near, self._paths.interface(path.far, self._paths.host_of[peer]))

    @cached_property
    def _matched(self) -> dict[tuple[int, int], Interface]:
        found = {machine: self._offers[machine].routable for machine in set(self._machine_of)}
        met_at = {offer.address for offer in self._offers if offer.address}
        return match_links(self._paths, self._machine_of, found, met_at)

    def _dial(self, peer: int, path: Path) -> Dial:
        port, machine = self._offers[peer].port, self._machine_of[peer]
        if machine == self._machine_of[self._rank]:
            return Dial("127.0.0.1", port)
        near = self._matched.get((path.near, self._here))
        far = self._matched.get((path.far, self._paths.host_of[peer]))
        if near and far:
            return Dial(far.address, port, near.address, near.device)
        if path.near == path.far and self._rank > peer:
            _log.warning(
                "allsum: ranks %d and %d share no subnet for links[%d]; it will be routed",
                *(peer, self._rank, path.near),
            )
        return Dial(self._routed_address(machine), port)

    def _routed_address(self, machine: int) -> str:
        """Prefer the address by which the machine came to the rendezvous, if it may be used."""
        first = self._offers[machine]
        allowed = [each.address for each in first.routable]
        came = [
            offer.address
            for offer, other in zip(self._offers, self._machine_of, strict=True)
            if other == machine and offer.address
        ]
        usable = [address for address in came if address in allowed]
        return next(iter([*first.advertised, *usable, *allowed, *came]), "")
