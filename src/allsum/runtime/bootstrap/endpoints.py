"""Chooses the addresses that each of a rank's TCP lanes joins.

A lane takes the probed path between the interfaces that its links name, if there is one. Otherwise
it takes a subnet that its links share, and failing that whatever the routers choose.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from allsum.runtime.discovery.path_table import PathTable, ProbedPath
from allsum.runtime.routing.paths import Path, Paths
from allsum.runtime.transport.addresses import match_links
from allsum.runtime.transport.connector import AddressPair, ConnectRequest, Key
from allsum.runtime.transport.interfaces import Interface
from allsum.runtime.transport.listen_info import ListenInfo

_FIRST_NUMBER = 1 << 28  # Above those of the `PathTable`.

_log = logging.getLogger("allsum")


class LaneEndpoints:
    """`machine_of` gives each rank's machine, as its first rank."""

    def __init__(
        self,
        rank: int,
        paths: Paths,
        machine_of: Sequence[int],
        infos: Sequence[ListenInfo],
        table: PathTable | None,
    ) -> None:
        self._rank, self._paths, self._here = rank, paths, paths.host_of[rank]
        self._machine_of, self._infos, self._table = machine_of, infos, table

    def lanes(self) -> dict[tuple[int, int], tuple[Key, ConnectRequest]]:
        """Return the connection for each (peer, number) on another host."""
        found = {}
        for peer, there in enumerate(self._paths.host_of):
            first = self._rank > peer
            if there == self._here:
                continue
            copies: Counter[ProbedPath] = Counter()
            for number, path in enumerate(self._paths.between(self._here, there)):
                if self._table and (probed := self._probed(self._table, peer, path)):
                    key = self._table.key(peer, probed, copies[probed])
                    found[peer, number] = key, self._table.request(peer, probed)
                    copies[probed] += 1
                else:
                    request = ConnectRequest(self._addresses(peer, path), first)
                    found[peer, number] = (peer, _FIRST_NUMBER + number), request
        return found

    def _probed(self, table: PathTable, peer: int, path: Path) -> ProbedPath | None:
        near = self._paths.interface(path.near, self._here)
        return table.find(peer, near, self._paths.interface(path.far, self._paths.host_of[peer]))

    @cached_property
    def _matched(self) -> dict[tuple[int, int], Interface]:
        found = {machine: self._infos[machine].routable for machine in set(self._machine_of)}
        met_at = {info.address for info in self._infos if info.address}
        return match_links(self._paths, self._machine_of, found, met_at)

    def _addresses(self, peer: int, path: Path) -> AddressPair:
        port, machine = self._infos[peer].port, self._machine_of[peer]
        if machine == self._machine_of[self._rank]:
            return AddressPair("127.0.0.1", port)
        near = self._matched.get((path.near, self._here))
        far = self._matched.get((path.far, self._paths.host_of[peer]))
        if near and far:
            return AddressPair(far.address, port, near.address, near.device)
        if path.near == path.far and self._rank > peer:
            _log.warning(
                "allsum: ranks %d and %d share no subnet for links[%d]; it will be routed",
                *(peer, self._rank, path.near),
            )
        return AddressPair(self._routed_address(machine), port)

    def _routed_address(self, machine: int) -> str:
        """Prefer the address from which the machine connected to rank 0, if it may be used."""
        first = self._infos[machine]
        allowed = [each.address for each in first.routable]
        seen = [
            info.address
            for info, other in zip(self._infos, self._machine_of, strict=True)
            if other == machine and info.address
        ]
        usable = [address for address in seen if address in allowed]
        return next(iter([*first.advertised, *usable, *allowed, *seen]), "")
