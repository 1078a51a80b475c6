"""Counts what crosses each of a rank's links, and warns of one that has become slow.

The counts are the kernel's, so they cost the data path nothing.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from allsum import _core
from allsum.network import format_bandwidth
from allsum.runtime.routing.paths import Paths
from allsum.runtime.transport.interfaces import Interface
from allsum.runtime.transport.tcp import TcpInfo

_SAMPLE_S = 0.25
# A link is slow if data has waited for it this long, while it did under this share of its due.
_SLOW_S, _SLOW_SHARE = 3.0, 0.5

_log = logging.getLogger("allsum")


@dataclass(frozen=True, slots=True)
class LinkStats:
    """One rank's traffic on one link, relayed bytes and allsum's own frames included.

    `rate` is the bytes per second that it sent while it had any to send; `bandwidth` is what the
    network says. `slow` is true while the link stays well under that.
    """

    link: int  # Its place in the links of the job's network.
    name: str
    interface: str
    bandwidth: float
    sent: int
    received: int
    rate: float
    slow: bool


@dataclass(slots=True)
class _Spell:
    """Traffic over some time."""

    sent: int = 0
    received: int = 0
    seconds: float = 0.0

    def add(self, other: "_Spell") -> None:
        self.sent += other.sent
        self.received += other.received
        self.seconds += other.seconds


@dataclass(slots=True)
class _Gauge:
    total: _Spell = field(default_factory=_Spell)  # Its time is that with data on the way.
    backlog: _Spell = field(default_factory=_Spell)  # Since the last verdict, while data waited.
    waiting: bool = False
    slow: bool = False


class LinkMonitor:
    """Between machines, a thread looks a few times a second."""

    def __init__(
        self, engine: _core.Engine, paths: Paths, rank: int, devices: Sequence[Interface]
    ) -> None:
        self._engine, self._paths, self._rank = engine, paths, rank
        self._here = paths.host_of[rank]
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._seen, self._when = self._read(), time.monotonic()
        self._link_of = {
            (peer, number): paths.between(self._here, paths.host_of[peer])[number].near
            for peer, number in self._seen
        }
        self.round_trip_s = max((info.round_trip_s for info in self._seen.values()), default=0.0)
        self._gauges = {link: _Gauge() for link in sorted(self._link_of.values())}
        self._thread = threading.Thread(target=self._watch, name="allsum link_monitor", daemon=True)
        if devices:
            self._thread.start()

    def stats(self) -> list[LinkStats]:
        self._sample()
        with self._lock:
            return [
                LinkStats(
                    link,
                    self._name(link),
                    self._paths.interface(link, self._here),
                    self._paths.network.links[link].bandwidth,
                    gauge.total.sent,
                    gauge.total.received,
                    gauge.total.sent / gauge.total.seconds if gauge.total.seconds else 0.0,
                    gauge.slow,
                )
                for link, gauge in self._gauges.items()
            ]

    def stop(self) -> None:
        """Call it before the engine closes."""
        self._sample()
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        while not self._stopped.wait(_SAMPLE_S):
            self._sample()

    def _read(self) -> dict[tuple[int, int], TcpInfo]:
        return {lane: TcpInfo.parse(raw) for lane, raw in self._engine.tcp_infos().items()}

    def _sample(self) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            infos, now = self._read(), time.monotonic()
            changes: dict[int, list[tuple[TcpInfo, TcpInfo]]] = defaultdict(list)
            for lane, info in infos.items():
                changes[self._link_of[lane]].append((self._seen[lane], info))
            elapsed, self._when = now - self._when, now
            self._seen |= infos
            news = [self._record(link, lanes, elapsed) for link, lanes in changes.items()]
        for warning in filter(None, news):
            _log.warning("%s", warning)

    def _record(self, link: int, lanes: list[tuple[TcpInfo, TcpInfo]], elapsed: float) -> str:
        """Return a warning, if the link has just turned out to be slow."""
        gauge = self._gauges[link]
        spell = _Spell(
            sum(new.delivered - old.delivered for old, new in lanes),
            sum(new.received - old.received for old, new in lanes),
            max(new.busy_s - old.busy_s for old, new in lanes),
        )
        gauge.total.add(spell)
        # A peer that does not read is not the link's fault, and nor is a link that is dead.
        refused = max(new.refused_s - old.refused_s for old, new in lanes) > elapsed / 4
        waited, gauge.waiting = gauge.waiting, any(new.unsent for _, new in lanes)
        if waited and gauge.waiting and spell.sent and not refused:
            gauge.backlog.add(spell)
        if gauge.backlog.seconds < _SLOW_S:
            return ""
        backlog, gauge.backlog, was_slow = gauge.backlog, _Spell(), gauge.slow
        rate = backlog.sent / backlog.seconds
        gauge.slow = rate < _SLOW_SHARE * self._due(link, backlog)
        if was_slow or not gauge.slow:
            return ""
        expected = format_bandwidth(self._paths.network.links[link].bandwidth)
        return (
            f"allsum: rank {self._rank} has sent at only {format_bandwidth(rate)} on the link "
            f"{self._name(link)} for {backlog.seconds:.0f} s, though it should carry {expected}. "
            "It, or a link further on, has slowed down; comm.replan() measures again"
        )

    def _due(self, link: int, traffic: _Spell) -> float:
        """Return the least that this rank should get, with everyone else at full speed."""
        paths, ranks_here = self._paths, len(self._paths.ranks_on[self._here])
        links = paths.network.links
        switch = dict(paths.ports[self._here]).get(link)
        if switch is None:
            forwards = links[link].duplex or paths.ends(links[link])[0] == self._here
            return links[link].bandwidth / ranks_here if forwards else 0.0
        segment, hosts = paths.segment_of(switch), len(paths.ranks_on)
        least = math.inf
        for each in links:
            switches = [end for end in paths.ends(each) if end not in paths.ranks_on]
            if switches and paths.segment_of(switches[0]) == segment:
                # One-sided traffic may be everybody's to one port, as in a gather.
                crowded = len(switches) == 2 or traffic.received < traffic.sent / 2
                least = min(least, each.bandwidth / (hosts - 1 if crowded else 1))
        return least / ranks_here

    def _name(self, link: int) -> str:
        network = self._paths.network
        return " - ".join(network.names[end] for end in self._paths.ends(network.links[link]))
