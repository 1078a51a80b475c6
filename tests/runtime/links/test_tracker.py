"""Which of a lane's ordinary traffic puts its links in doubt."""

from types import SimpleNamespace

import pytest

import allsum
from allsum.runtime.links import tracker
from allsum.runtime.routing.paths import Paths


@pytest.mark.parametrize(
    ("share", "queued_samples", "limited"),
    [(0.1, 1, False), (0.1, 2, True), (0.4, 3, False), (0.4, 5, True)],
)
def test_bursts_on_a_healthy_link_raise_no_doubt(share, queued_samples, limited):
    paths = Paths(allsum.load_network("line:2@8Mbit/s"))

    def sample(index):
        counters = SimpleNamespace(
            from_kernel=True,
            delivered=int(index * share * 250_000),
            busy_s=index / 4,
            refused_s=0.0,
            unacknowledged=100_000 * (index < queued_samples),
            segment_bytes=1500,
            round_trip_s=1e-4,
        )
        return tracker.Sample(index / 4, {(1, 0): counters})

    watching = tracker.Tracker(None, paths, 0, may_raise=False)
    samples = [sample(index) for index in range(5)]
    (usage,) = watching._usages(samples, tracker._has_queued, by_busy_time=True)
    assert usage.limited == limited


@pytest.mark.parametrize(("busy_share", "limited"), [(0.2, False), (1.0, True)])
def test_bursts_beside_a_lane_to_a_far_site_raise_no_doubt(busy_share, limited):
    paths = Paths(allsum.load_network("sites:2x2@8Mbit/s,uplink=1Mbit/s,uplink-latency=50ms"))

    def counters(rate, busy_share, round_trip_s, unacknowledged, seconds):
        return SimpleNamespace(
            from_kernel=True,
            delivered=int(rate * seconds),
            busy_s=busy_share * seconds,
            refused_s=0.0,
            unacknowledged=unacknowledged,
            segment_bytes=1500,
            round_trip_s=round_trip_s,
        )

    def sample(index):
        near = counters(180_000, busy_share, 1e-4, 100_000 * (index % 2), index / 4)
        far = counters(30_000, 1.0, 0.1, 3000, index / 4)
        return tracker.Sample(index / 4, {(1, 0): near, (2, 0): far})

    watching = tracker.Tracker(None, paths, 0, may_raise=False)
    samples = [sample(index) for index in range(5)]
    near, far = watching._usages(samples, tracker._has_queued, by_busy_time=True)
    assert (near.limited, far.limited) == (limited, False)
