"""Times collectives in allsum and its peers, side by side, and checks their results."""

from allsum.lab.bench.joined import bench_joined
from allsum.lab.bench.launched import bench_launched
from allsum.lab.bench.runner import BenchRow
from allsum.lab.bench.settings import COLLECTIVES, Settings

__all__ = ["COLLECTIVES", "BenchRow", "Settings", "bench_joined", "bench_launched"]
