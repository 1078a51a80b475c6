"""Counts what crosses each of a rank's links, and warns of one that has become slow.

The counts are the kernel's, so they cost the data path nothing. Where the kernel keeps none, as
under gVisor, bytes are counted but no rate is known, and no link is called slow.
"""

import contextlib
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
from allsum.runtime.threads import start_thread
from allsum.runtime.transport.interfaces import Interface

_SAMPLE_S = 0.25
# A link is slow if data has waited for it this long, while it ran under this share of its rate.
_SLOW_S, _SLOW_SHARE = 3.0, 0.5

_log = logging.getLogger("allsum")

_Change = tuple[_core.ConnectionCounters, _core.ConnectionCounters]  # Before, and now.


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
class _Traffic:
    """Bytes moved in some number of seconds."""

    sent: int = 0
    received: int = 0
    seconds: float = 0.0

    def add(self, other: "_Traffic") -> None:
        self.sent += other.sent
        self.received += other.received
        self.seconds += other.seconds


@dataclass(slots=True)
class _LinkState:
    total: _Traffic = field(default_factory=_Traffic)  # Its time is that with data on the way.
    backlog: _Traffic = field(default_factory=_Traffic)  # Since the last check, while data waited.
    waiting: bool = False
    slow: bool = False


class LinkMonitor:
    """Between machines, a thread reads the counters a few times a second."""

    def __init__(
        self, engine: _core.Engine, paths: Paths, rank: int, devices: Sequence[Interface]
    ) -> None:
        self._engine, self._paths, self._rank = engine, paths, rank
        self._here = paths.host_of[rank]
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._seen, self._when = self._engine.counters(), time.monotonic()
        self._link_of = {
            (peer, number): paths.between(self._here, paths.host_of[peer])[number].near
            for peer, number in self._seen
        }
        self.round_trip_s = max((info.round_trip_s for info in self._seen.values()), default=0.0)
        self._links = {link: _LinkState() for link in sorted(self._link_of.values())}
        self._thread = threading.Thread(target=self._run, name="allsum link monitor", daemon=True)
        if devices:
            start_thread(self._thread, rank)

    def stats(self) -> list[LinkStats]:
        self._sample()
        with self._lock:
            return [
                LinkStats(
                    link,
                    self._name(link),
                    self._paths.interface(link, self._here),
                    self._paths.network.links[link].bandwidth,
                    state.total.sent,
                    state.total.received,
                    state.total.sent / state.total.seconds if state.total.seconds else 0.0,
                    state.slow,
                )
                for link, state in self._links.items()
            ]

    def stop(self) -> None:
        """Call it before the engine closes."""
        with contextlib.suppress(MemoryError):
            self._sample()
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(_SAMPLE_S):
            with contextlib.suppress(MemoryError):  # The next sample counts what this one missed.
                self._sample()

    def _sample(self) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            infos, now = self._engine.counters(), time.monotonic()
            changes: dict[int, list[_Change]] = defaultdict(list)
            for lane, info in infos.items():
                changes[self._link_of[lane]].append((self._seen[lane], info))
            elapsed, self._when = now - self._when, now
            self._seen |= infos
            warnings = [self._record(link, lanes, elapsed) for link, lanes in changes.items()]
        for warning in filter(None, warnings):
            _log.warning("%s", warning)

    def _record(self, link: int, lanes: list[_Change], elapsed: float) -> str:
        """Return a warning, if the link has just turned out to be slow."""
        state = self._links[link]
        recent = _Traffic(
            sum(new.delivered - old.delivered for old, new in lanes),
            sum(new.received - old.received for old, new in lanes),
            max(new.busy_s - old.busy_s for old, new in lanes),
        )
        state.total.add(recent)
        # A peer that does not read is not the link's fault, and nor is a link that is dead.
        refused = max(new.refused_s - old.refused_s for old, new in lanes) > elapsed / 4
        waited, state.waiting = state.waiting, any(new.unsent for _, new in lanes)
        if waited and state.waiting and recent.sent and not refused:
            state.backlog.add(recent)
        if state.backlog.seconds < _SLOW_S:
            return ""
        backlog, state.backlog, was_slow = state.backlog, _Traffic(), state.slow
        rate = backlog.sent / backlog.seconds
        state.slow = rate < _SLOW_SHARE * self._fair_rate(link, backlog)
        if was_slow or not state.slow:
            return ""
        expected = format_bandwidth(self._paths.network.links[link].bandwidth)
        return (
            f"allsum: rank {self._rank} has sent at only {format_bandwidth(rate)} on the link "
            f"{self._name(link)} for {backlog.seconds:.0f} s, though it should carry {expected}. "
            "It, or a link further on, has slowed down; comm.replan() measures again"
        )

    def _fair_rate(self, link: int, traffic: _Traffic) -> float:
        """Return the least that this rank should get, with everyone else at full speed."""
        paths, ranks_here = self._paths, len(self._paths.ranks_on[self._here])
        links = paths.network.links
        switch = dict(paths.switch_links[self._here]).get(link)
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
