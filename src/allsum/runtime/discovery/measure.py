"""Runs the measurement: rank 0 assigns the flows of each round, and the machines run them."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from allsum.network import Network, format_bandwidth, load_network
from allsum.runtime.discovery.cache import Cache
from allsum.runtime.discovery.path_table import PathTable
from allsum.runtime.discovery.rounds import Experiment, Flow
from allsum.runtime.discovery.schedule import measure_all, still_hold
from allsum.runtime.discovery.segments import Reachability
from allsum.runtime.discovery.to_network import to_network
from allsum.runtime.discovery.traffic import TrafficGenerator
from allsum.runtime.transport.connector import Connector, Key
from allsum.settings import EnvSettings

# After this long, rounds that only add detail are left out.
_BUDGET_S, _BUDGET_S_PER_MACHINE, _LONGEST_BUDGET_S = 2.0, 0.1, 20.0

_log = logging.getLogger("allsum")


async def measure(connector: Connector, table: PathTable, settings: EnvSettings) -> Network:
    """Return the same network on every rank. Rank 0 keeps the cache."""
    oob = connector.oob
    coordinator = _Coordinator(table, settings) if oob.rank == 0 else None

    def decide(reports: list[Any]) -> list[Any]:
        assert coordinator
        return coordinator.next_assignments(reports)

    traffic, rates = TrafficGenerator(), None
    try:
        while "network" not in (assignment := await oob.gather_scatter(rates, decide)):
            rates = await _run_round(assignment, connector, table, traffic)
        traffic.send(())
        await traffic.drain()
        traffic.read_at_once()
        written = [
            (key[0], (key[1], traffic.written[each])) for key, each in connector.connections.items()
        ]
        for peer, (number, count) in await oob.all_to_all(written):
            await traffic.finish_reading(connector.connections[peer, number], count)
    finally:
        traffic.close()
    return load_network(assignment["network"])


async def _run_round(
    assignment: Any, connector: Connector, table: PathTable, traffic: TrafficGenerator
) -> list[float]:
    """Time our incoming flows while everybody's run. They go on until the next assignment."""
    requests = {}

    def keys(peer: int, near: str, far: str, streams: int, *_: int) -> list[Key]:
        probed = table.find(peer, near, far)
        assert probed
        own = [table.key(peer, probed, copy) for copy in range(streams)]
        requests.update(dict.fromkeys(own, table.request(peer, probed)))
        return own

    outgoing = [key for flow in assignment["send"] for key in keys(*flow)]
    incoming = [keys(*flow) for flow in assignment["receive"]]
    if assignment["connect"]:
        traffic.send(())  # A handshake in a full queue would be slow, and might be lost.
        await traffic.drain()
        await connector.establish(requests, proved=True)
    flows = [[connector.connections[key] for key in own] for own in incoming]
    traffic.receive(connection for flow in flows for connection in flow)
    traffic.send(connector.connections[key] for key in outgoing)
    await traffic.drain()
    await traffic.warm_up(flows)
    await connector.oob.gather(None)
    return await traffic.measure(flows, [flow[-1] for flow in assignment["receive"]])


class _Coordinator:
    """Rank 0's part. NICs are numbered by address, so the cache suits any order of ranks."""

    def __init__(self, table: PathTable, settings: EnvSettings) -> None:
        self._machine_of = table.machine_of
        self._folder, self._afresh = settings.cache, settings.measure_afresh
        names = {
            nic: [sorted(each.address for each in table.infos[nic[0]].routable), nic[1]]
            for probed in table.every
            for nic in probed.nics
        }
        self._nics = sorted(names, key=lambda nic: (names[nic], nic))
        self._names = [names[nic] for nic in self._nics]
        index_of = {nic: index for index, nic in enumerate(self._nics)}
        trips = {}
        for probed in table.every:
            a, b = sorted(index_of[nic] for nic in probed.nics)
            trips[a, b] = probed.round_trip_s
        self._reach = Reachability([machine for machine, _ in self._nics], trips)
        self._streams = dict.fromkeys(trips, 1)  # The connections that each path has.
        self._experiment = self._find_network()
        self._flows: list[Flow] = []

    def next_assignments(self, reports: Sequence[Any]) -> list[Any]:
        """Take each rank's rates for the last round, and return its assignment for the next."""
        try:
            if self._flows:
                own = [iter(report) for report in reports]
                rates = [next(own[self._nics[flow.target][0]]) for flow in self._flows]
                _log.debug("measured %s", self._describe(rates))
                self._flows = self._experiment.send(rates)
            else:
                self._flows = next(self._experiment)
        except StopIteration as stop:
            return [{"network": stop.value.to_dict()}] * len(reports)
        return self._assignments(len(reports))

    def _assignments(self, size: int) -> list[Any]:
        assignments: list[dict[str, Any]] = [{"send": [], "receive": []} for _ in range(size)]
        connect = False
        for flow in self._flows:
            (here, near), (there, far) = self._nics[flow.source], self._nics[flow.target]
            assignments[here]["send"].append([there, near, far, flow.streams])
            assignments[there]["receive"].append([here, far, near, flow.streams, flow.packets])
            path = min(flow[:2]), max(flow[:2])
            connect |= flow.streams > self._streams[path]
            self._streams[path] = max(self._streams[path], flow.streams)
        return [assignment | {"connect": connect} for assignment in assignments]

    def _find_network(self) -> Experiment[Network]:
        began = time.monotonic()
        cache = Cache(self._folder, self._names, self._reach) if self._folder else None
        trees = cache.load() if cache and not self._afresh else None
        if cache and trees:
            if (yield from still_hold(trees, self._reach)):
                _log.info("the measurements in %s still hold", cache.path)
                return to_network(self._machine_of, self._nics, trees)
            _log.info("the links have changed since %s was written", cache.path)
        machines = len(set(self._machine_of))
        budget_s = min(_BUDGET_S + _BUDGET_S_PER_MACHINE * machines, _LONGEST_BUDGET_S)
        deadline = time.monotonic() + budget_s
        trees = yield from measure_all(self._reach, lambda: time.monotonic() > deadline)
        _log.info("measured the links in %.1f s", time.monotonic() - began)
        if cache:
            cache.save(trees)
        return to_network(self._machine_of, self._nics, trees)

    def _describe(self, rates: Sequence[float]) -> str:
        names = [f"rank {machine} {device}" for machine, device in self._nics]
        return "; ".join(
            f"{names[flow.source]} to {names[flow.target]} x{flow.streams} {format_bandwidth(rate)}"
            for flow, rate in zip(self._flows, rates, strict=True)
        )
