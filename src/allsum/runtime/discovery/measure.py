"""Runs the measurement: rank 0 gives the orders for each round, and the machines carry them out."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from allsum.network import Network, format_bandwidth, load_network
from allsum.runtime.discovery.cache import Cache
from allsum.runtime.discovery.path_table import PathTable
from allsum.runtime.discovery.rounds import Experiment, Flow
from allsum.runtime.discovery.schedule import measure_all, still_hold
from allsum.runtime.discovery.segments import Reach
from allsum.runtime.discovery.to_network import chart
from allsum.runtime.discovery.traffic import Pump
from allsum.runtime.transport.connector import Connector, Key
from allsum.runtime.transport.out_of_band import Decide
from allsum.settings import Settings

# After this long, rounds that only add detail are left out.
_BUDGET_S, _BUDGET_S_PER_MACHINE, _LONGEST_BUDGET_S = 2.0, 0.1, 20.0

_log = logging.getLogger("allsum")


async def measure(connector: Connector, atlas: PathTable, settings: Settings) -> Network:
    """Return the same network on every rank. Rank 0 keeps the cache."""
    oob = connector.oob
    decide: Decide = list  # Only rank 0's is called.
    if oob.rank == 0:
        decide = _Conductor(atlas, settings.cache, settings.measure_afresh).next_orders
    pump, rates = Pump(), None
    try:
        while "network" not in (order := await oob.gather_scatter(rates, decide)):
            rates = await _carry_out(order, connector, atlas, pump)
        pump.send(())
        await pump.drain(to_the_end=True)
        pump.read_at_once()
        written = [
            (key[0], (key[1], pump.written[each])) for key, each in connector.connections.items()
        ]
        for peer, (number, count) in await oob.deliver(written):
            await pump.finish_reading(connector.connections[peer, number], count)
    finally:
        pump.close()
    return load_network(order["network"])


async def _carry_out(order: Any, connector: Connector, atlas: PathTable, pump: Pump) -> list[float]:
    """Time our incoming flows while everybody's run. They go on until the next order."""
    wishes = {}

    def keys(peer: int, near: str, far: str, streams: int, *_: int) -> list[Key]:
        trail = atlas.find(peer, near, far)
        assert trail
        own = [atlas.key(peer, trail, copy) for copy in range(streams)]
        wishes.update(dict.fromkeys(own, atlas.wish(peer, trail)))
        return own

    outgoing = [key for flow in order["send"] for key in keys(*flow)]
    incoming = [keys(*flow) for flow in order["receive"]]
    if order["connect"]:
        pump.send(())  # A handshake in a full queue would be slow, and might be lost.
        await pump.drain()
        await connector.establish(wishes, proved=True)
    flows = [[connector.connections[key] for key in own] for own in incoming]
    pump.receive(connection for flow in flows for connection in flow)
    pump.send(connector.connections[key] for key in outgoing)
    await pump.drain()
    await pump.warm_up(flows)
    await connector.oob.gather(None)
    return await pump.clock(flows, [flow[-1] for flow in order["receive"]])


class _Conductor:
    """Rank 0's part. Ports are numbered by their addresses, so ranks may change places."""

    def __init__(self, atlas: PathTable, cache: Path | None, afresh: bool) -> None:
        self._machine_of, self._folder, self._afresh = atlas.machine_of, cache, afresh
        names = {
            port: [sorted(each.address for each in atlas.offers[port[0]].routable), port[1]]
            for trail in atlas.every
            for port in trail.ports
        }
        self._ports = sorted(names, key=lambda port: (names[port], port))
        self._names = [names[port] for port in self._ports]
        place = {port: index for index, port in enumerate(self._ports)}
        trips = {}
        for trail in atlas.every:
            a, b = sorted(place[port] for port in trail.ports)
            trips[a, b] = trail.round_trip_s
        self._reach = Reach([machine for machine, _ in self._ports], trips)
        self._streams = dict.fromkeys(trips, 1)  # The connections that each path has.
        self._experiment = self._find_network()
        self._flows: list[Flow] = []

    def next_orders(self, reports: Sequence[Any]) -> list[Any]:
        """Take each rank's rates for the last round, and return its order for the next."""
        try:
            if self._flows:
                own = [iter(report) for report in reports]
                rates = [next(own[self._ports[flow.target][0]]) for flow in self._flows]
                _log.debug("measured %s", self._describe(rates))
                self._flows = self._experiment.send(rates)
            else:
                self._flows = next(self._experiment)
        except StopIteration as stop:
            return [{"network": stop.value.to_dict()}] * len(reports)
        return self._orders(len(reports))

    def _orders(self, size: int) -> list[Any]:
        orders: list[dict[str, Any]] = [{"send": [], "receive": []} for _ in range(size)]
        connect = False
        for flow in self._flows:
            (here, near), (there, far) = self._ports[flow.source], self._ports[flow.target]
            orders[here]["send"].append([there, near, far, flow.streams])
            orders[there]["receive"].append([here, far, near, flow.streams, flow.packets])
            path = min(flow[:2]), max(flow[:2])
            connect |= flow.streams > self._streams[path]
            self._streams[path] = max(self._streams[path], flow.streams)
        return [order | {"connect": connect} for order in orders]

    def _find_network(self) -> Experiment[Network]:
        began = time.monotonic()
        cache = Cache(self._folder, self._names, self._reach) if self._folder else None
        trees = cache.load() if cache and not self._afresh else None
        if cache and trees:
            if (yield from still_hold(trees, self._reach)):
                _log.info("the measurements in %s still hold", cache.path)
                return chart(self._machine_of, self._ports, trees)
            _log.info("the links have changed since %s was written", cache.path)
        machines = len(set(self._machine_of))
        budget_s = min(_BUDGET_S + _BUDGET_S_PER_MACHINE * machines, _LONGEST_BUDGET_S)
        deadline = time.monotonic() + budget_s
        trees = yield from measure_all(self._reach, lambda: time.monotonic() > deadline)
        _log.info("measured the links in %.1f s", time.monotonic() - began)
        if cache:
            cache.save(trees)
        return chart(self._machine_of, self._ports, trees)

    def _describe(self, rates: Sequence[float]) -> str:
        names = [f"rank {machine} {device}" for machine, device in self._ports]
        return "; ".join(
            f"{names[flow.source]} to {names[flow.target]} x{flow.streams} {format_bandwidth(rate)}"
            for flow, rate in zip(self._flows, rates, strict=True)
        )
