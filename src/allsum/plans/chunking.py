"""The size of a plan's chunks. Lowering and the simulator both take it from here."""

import statistics
from typing import NamedTuple

import numpy as np

from allsum._core import simulator as native
from allsum.network import Network
from allsum.plans.model import Plan
from allsum.plans.traffic import depth

# What one more frame costs: about this much of a link's time, and its headers.
_FRAME_S = 10e-6
_FRAME_BYTES = 128
_CHUNK_LIMITS = (16 << 10, 256 << 10)
# Each stream may hold two chunks without borrowing from the pool. Together they aim under this.
_RESERVE_BYTES = 16 << 20


class ChunkRule(NamedTuple):
    """Chunks of about sqrt(scale * size) balance the pipeline's fill against the cost of frames."""

    scale: int = _CHUNK_LIMITS[1]
    most: int = _CHUNK_LIMITS[1]

    @classmethod
    def of(cls, plan: Plan) -> "ChunkRule":
        """Return the rule for a plan."""
        least, most = _CHUNK_LIMITS
        reserved = _RESERVE_BYTES // (2 * _most_streams(plan))
        rule = cls.for_pipeline(plan.network, plan.rate, depth(plan))
        return rule._replace(most=min(max(reserved, least), most))

    @classmethod
    def for_pipeline(cls, network: Network, rate: float, hops: int) -> "ChunkRule":
        """Return the rule for bytes that are passed on `hops` times, and flow at `rate` in all."""
        if not network.arcs:
            return cls()
        bandwidth = statistics.median(link.bandwidth for link in network.links)
        frame_bytes = _FRAME_S * bandwidth + _FRAME_BYTES
        return cls(int(min(frame_bytes * bandwidth / rate / max(hops, 1), 1 << 40)) + 1)

    def chunk_bytes(self, size_bytes: int) -> int:
        """Return the length of the chunks in a call of that size."""
        return native.chunk_for(self.scale, self.most, size_bytes)


def _most_streams(plan: Plan) -> int:
    """Return the most partial sums that one rank receives, with the results that it sends."""
    routes, count = plan.route_arrays, len(plan.network.ranks)
    streams = np.bincount(routes.sources[[path.route for path in plan.paths]], minlength=count)
    for phase, runs in plan.forest.phases.items():
        holders = (routes.targets if phase == "reduce" else routes.sources)[runs.route]
        streams += np.bincount(holders, runs.stop - runs.first, count).astype(streams.dtype)
    return max(int(streams.max()), 1)
