"""One rank's part in following the links' rates. The link monitor's thread runs all of it."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from allsum import _core
from allsum._core import links
from allsum.runtime.links.coordinator import REPORT_S, SKEW_S, Coordinator, Probe
from allsum.runtime.links.usage import Loads, Usage
from allsum.runtime.routing.paths import Arc, Paths
from allsum.runtime.routing.table import RoutingTable

SAMPLE_S = SKEW_S  # Notes are read with each sample.

_PROBE_SAMPLE_S = 0.05
_WINDOW_SAMPLES = 5
# The kernel counts busy time in ticks, and a shorter time says little about a rate.
_LEAST_BUSY_S = 0.1
_LEAST_BYTES = 16 << 10
# Ordinary traffic waits for the network if a queue this long shows in so many of those samples.
_QUEUE_S, _QUEUED_SAMPLES = 5e-3, 2
_BURSTS_SHARE = 0.25  # Above this share of a path's rate, the queue must show in all of them.
# A lane under padding is limited by the network if data waits in this share of the samples.
_ALWAYS = 0.8
_PADDING_S, _PADDING_BYTES = 250e-6, (4 << 10, 256 << 10)


class Sample(NamedTuple):
    """The counters of this rank's lanes, by peer and number."""

    when: float
    counters: Mapping[tuple[int, int], _core.ConnectionCounters]


@dataclass(slots=True)
class _Measuring:
    """This rank's part in a probe."""

    coordinator: int
    number: int
    start: float
    stop: float
    samples: list[Sample] = field(default_factory=list)


class Tracker:
    """`rates` are those that differ from the network's. Every rank comes to have the same."""

    def __init__(self, engine: _core.Engine, paths: Paths, rank: int, *, may_raise: bool) -> None:
        self.rates: Mapping[Arc, float] = {}
        self._engine, self._paths, self._rank, self._may_raise = engine, paths, rank, may_raise
        self._version = 0
        self._window: deque[Sample] = deque(maxlen=_WINDOW_SAMPLES)
        self._report_at = 0.0
        self._measuring: _Measuring | None = None
        self._coordinator: Coordinator | None = None
        self._own_notes: list[tuple[int, bytes]] = []

    @property
    def pause_s(self) -> float:
        """How long to wait for the next sample."""
        return _PROBE_SAMPLE_S if self._measuring or self._own_notes else SAMPLE_S

    def advance(self, sample: Sample, routing: RoutingTable) -> None:
        """Take a sample, and serve the notes. `routing` has the ranks and lanes that work."""
        leader, now = min(routing.ranks), sample.when
        if leader == self._rank and not self._coordinator:
            self._coordinator = Coordinator(self._paths, self.rates, may_raise=self._may_raise)
        if self._measuring:
            self._measure(self._measuring, sample)
        else:
            self._observe(sample, leader)
        notes, self._own_notes = self._own_notes + links.take_notes(self._engine), []
        for sender, note in notes:
            self._receive(sender, now, *json.loads(note))
        if self._coordinator:
            self._coordinate(self._coordinator, routing, now)

    def _send(self, rank: int, *note: object) -> None:
        text = json.dumps(note).encode()
        if rank == self._rank:
            self._own_notes.append((rank, text))
        else:
            links.send_note(self._engine, rank, text)

    def _receive(self, sender: int, now: float, kind: str, number: int, body: Any) -> None:
        if kind == "probe":
            self._start(sender, Probe(number, *body), now)
        elif kind == "rates" and number > self._version:
            self._version, self.rates = number, {Arc(*arc): rate for arc, rate in body}
        elif kind == "report" and self._coordinator:
            self._coordinator.report(sender, [Usage(*each) for each in body], now)
        elif kind == "answer" and self._coordinator:
            self._coordinator.answer(sender, number, [Usage(*each) for each in body])

    def _coordinate(self, coordinator: Coordinator, routing: RoutingTable, now: float) -> None:
        if probe := coordinator.advance(routing, now):
            for rank in routing.ranks:
                own = [lane for lane in probe.lanes if lane[0] == rank]
                self._send(rank, "probe", probe.number, (own, *probe[2:]))
        if coordinator.rates != self.rates:
            self._version, self.rates = self._version + 1, dict(coordinator.rates)
            for rank in routing.ranks - {self._rank}:
                self._send(rank, "rates", self._version, list(self.rates.items()))

    def _observe(self, sample: Sample, leader: int) -> None:
        """Report recent traffic, unless the known rates explain it and none has been changed."""
        self._window.append(sample)
        if len(self._window) < _WINDOW_SAMPLES or sample.when < self._report_at:
            return
        usages = self._usages(self._window, _has_queued, by_busy_time=True)
        loads = Loads(self._paths, self.rates, usages)
        if not (loads.seem_slower() or (self._may_raise and loads.seem_faster())):
            if not (self.rates and usages):
                return
            usages = [u for u in usages if self.rates.keys() & self._paths.crossed(*u[:3])]
        self._send(leader, "report", 0, usages)
        self._report_at = sample.when + REPORT_S - SAMPLE_S / 2

    def _start(self, coordinator: int, probe: Probe, now: float) -> None:
        start = now + probe.skew_s + probe.warm_up_s
        self._measuring = _Measuring(coordinator, probe.number, start, start + probe.window_s)
        paths, (least, most) = self._paths, _PADDING_BYTES
        for _, peer, number in probe.lanes:
            path = paths.between(paths.host_of[self._rank], paths.host_of[peer])[number]
            frame_bytes = int(min(max(path.bandwidth * _PADDING_S, least), most))
            hop = paths.hop(self._rank, peer, path.path_class)
            links.pad(self._engine, hop, frame_bytes, self._measuring.stop + probe.skew_s - now)

    def _measure(self, measuring: _Measuring, sample: Sample) -> None:
        if sample.when >= measuring.start:
            measuring.samples.append(sample)
        if sample.when < measuring.stop:
            return
        # A rank that was stopped meanwhile has measured nothing, and its silence voids the probe.
        least = max((measuring.stop - measuring.start) // SAMPLE_S + 1, 2)
        if len(measuring.samples) >= least and sample.when < measuring.stop + SAMPLE_S:
            usages = self._usages(measuring.samples, _is_backlogged, by_busy_time=False)
            self._send(measuring.coordinator, "answer", measuring.number, usages)
        self._measuring = None
        self._window.clear()

    def _usages(
        self,
        samples: Sequence[Sample],
        waits: Callable[[Sequence[_core.ConnectionCounters], float], bool],
        *,
        by_busy_time: bool,
    ) -> list[Usage]:
        """Return the usage of each lane that carried data."""
        first, last = samples[0], samples[-1]
        series = {
            lane: [each.counters[lane] for each in samples if lane in each.counters]
            for lane, new in last.counters.items()
            if new.from_kernel and lane in first.counters
            if new.delivered - first.counters[lane].delivered >= _LEAST_BYTES
        }
        own_arc = {lane: self._paths.crossed(self._rank, *lane)[0] for lane in series}
        busy_s: dict[Arc, float] = defaultdict(lambda: _LEAST_BUSY_S)
        for lane, (old, *_, new) in series.items():
            busy_s[own_arc[lane]] = max(busy_s[own_arc[lane]], new.busy_s - old.busy_s)
        moved = {lane: each[-1].delivered - each[0].delivered for lane, each in series.items()}
        on_arc = Counter[Arc]()
        for lane, count in moved.items():
            on_arc[own_arc[lane]] += count
        usages = []
        for lane, counts in series.items():
            old, new, arc = counts[0], counts[-1], own_arc[lane]
            seconds = busy_s[arc] if by_busy_time else last.when - first.when
            # A peer that does not read is not the link's fault.
            refused = new.refused_s - old.refused_s > seconds / 4
            limited = (
                seconds > _LEAST_BUSY_S and not refused and waits(counts, on_arc[arc] / seconds)
            )
            # A lane with a long round trip keeps the link's clock running while the link is idle.
            own_rate = moved[lane] / max(new.busy_s - old.busy_s, _LEAST_BUSY_S)
            shown = max(on_arc[arc] / seconds, own_rate)
            if limited and by_busy_time and self._may_be_bursts(lane, shown):
                limited = _has_queued(counts, on_arc[arc] / seconds, len(counts))
            usages.append(Usage(self._rank, *lane, round(moved[lane] / seconds), limited))
        return usages

    def _may_be_bursts(self, lane: tuple[int, int], rate: float) -> bool:
        """Whether a healthy lane could show this rate, by waiting for its acknowledgements."""
        paths, (peer, number) = self._paths, lane
        path = paths.between(paths.host_of[self._rank], paths.host_of[peer])[number]
        changed = self.rates.keys() & paths.crossed(self._rank, peer, number)
        return not changed and rate > _BURSTS_SHARE * path.bandwidth


def _has_queued(
    counts: Sequence[_core.ConnectionCounters], rate: float, times: int = _QUEUED_SAMPLES
) -> bool:
    """Whether data was seen waiting, in the socket or the network. `rate` is the whole link's."""
    queued = (
        each.unacknowledged > 2 * (each.segment_bytes + rate * each.round_trip_s) + rate * _QUEUE_S
        for each in counts
    )
    return sum(queued) >= times


def _is_backlogged(counts: Sequence[_core.ConnectionCounters], _: float) -> bool:
    """Whether the network nearly always had data, with more in the socket, and no long outage."""
    waiting = sum(0 < each.unsent < each.unacknowledged for each in counts)
    thirds = [counts[third * (len(counts) - 1) // 3].delivered for third in range(4)]
    return waiting >= _ALWAYS * len(counts) and all(a < b for a, b in pairwise(thirds))
