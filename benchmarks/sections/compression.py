"""What compression gains on a slow switch, and what it costs where it cannot gain."""

import os
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import allsum
from allsum.lab.job import Cluster
from allsum.network import format_duration, format_size
from benchmarks.harness.ranks import emulated, on_ranks, shared_with_peers
from benchmarks.harness.tables import KIB, MIB, Output, RunOptions, heading, line, speed_up
from benchmarks.harness.timing import medians, sample, slowest_on

# Title: the type, whether lossless compression is on, and the lossy codec.
_WAYS = {
    "Off": ("float32", False, None),
    "float32": ("float32", True, None),
    "bfloat16": ("bfloat16", True, None),
    "`bf16`": ("float32", True, "bf16"),
    "`int8`": ("float32", True, "int8"),
}
_SWITCHES = [
    ("star:4@100Mbit/s", 4 * MIB, 3),
    ("star:8@100Mbit/s", 4 * MIB, 3),
    ("star:2@1Gbit/s", 16 * MIB, 9),
    ("star:4@1Gbit/s", 16 * MIB, 9),
]
_NO_GAIN = [
    ("random bits", "star:4@100Mbit/s", 256 * KIB),
    ("random bits", "star:4@1Gbit/s", 4 * MIB),
    ("normal noise", "line:2@10Gbit/s", 16 * MIB),
    ("normal noise", "star:4@1Gbit/s", 8),
    ("normal noise", "star:4@1Gbit/s", 64 * KIB),
]
_TRAINING_NETWORK = "star:4@100Mbit/s"
_ON = {"ALLSUM_COMPRESS": "auto"}


def gain(options: RunOptions) -> Output:
    """Compression on one switch

    All-reduce of normal noise, as a multiple of the tree bound, with no network file. The first
    column is float32 under `ALLSUM_COMPRESS=off`, the next two are exact under the default
    settings, and the last two are float32 with `compress=`. Medians of 3 calls, or 9 at 1 Gbit/s,
    which take turns. At that rate ranks that share a core are limited by it, and vary by a tenth.
    """
    yield heading("Network", "Size", *_WAYS)
    for network, size, rounds in options.cases(_SWITCHES):
        size = MIB if options.quick else size
        cluster = emulated(network, hidden=True)
        seconds = on_ranks(cluster, _time_ways, size, options.rounds(rounds))[0]
        least_s = size / allsum.plan(network).tree_bound
        yield line(f"`{network}`", format_size(size), *(f"{least_s / s:.2f}" for s in seconds))


def cost(options: RunOptions) -> Output:
    """Where compression cannot gain

    Two jobs in the same processes, one of them under `ALLSUM_COMPRESS=off`, take turns. Noise is
    averaged, and random bits are all-gathered as float32. Medians of 15 samples.
    """
    yield heading("Data", "Network", "Size", "Off", "On", "Speed-up")
    for data, network, size in options.cases(_NO_GAIN):
        off_s, on_s = on_ranks(emulated(network), _time_both, data, size, options.rounds(15))[0]
        times = map(format_duration, (off_s, on_s))
        yield line(data, f"`{network}`", format_size(size), *times, speed_up(on_s, off_s))


def training_speed(options: RunOptions) -> Output:
    """DDP with compression

    Whole steps of fine-tuning the first three layers of `all-MiniLM-L6-v2`, a pretrained BERT, on
    processors, with 4 passages of 24 tokens a rank. Its word embeddings are frozen, since their
    gradient is nearly all zeros and would flatter compression. That leaves 22 MB of dense
    gradients. All copies are trained in the same processes, on `star:4@100Mbit/s`. Medians of 3
    steps.
    """
    from benchmarks.sections import fine_tuning

    yield heading("Exchange", "Step", "Speed-up")
    cluster = shared_with_peers(_TRAINING_NETWORK, hidden=True)
    arguments = fine_tuning.fetch(), options.rounds(3)
    seconds = on_ranks(cluster, fine_tuning.time_steps, *arguments, variables=_ON)[0]
    for way, step_s in seconds.items():
        yield line(way, format_duration(step_s), speed_up(step_s, seconds["Gloo"]))


def training_loss(options: RunOptions) -> Output:
    """Loss under the DDP hook

    The same model learns which topic of Python's own help a passage is from, for 200 steps of
    AdamW, from the same start and on the same batches. To save time the ranks talk over loopback,
    but they plan for the same switch, and so round as they would there.
    """
    from benchmarks.sections import fine_tuning

    yield heading("Exchange", "Held-out loss at the start", "At the end", "Against exact")
    arguments = fine_tuning.fetch(), options.rounds(200)
    variables = _ON | {"ALLSUM_NETWORK": _TRAINING_NETWORK}
    losses = on_ranks(Cluster(4), fine_tuning.train, *arguments, variables=variables)[0]
    for way, (first, last) in losses.items():
        yield line(way, f"{first:.4f}", f"{last:.4f}", f"{last / losses['exact'][1] - 1:+.2%}")


def _join_twice() -> Sequence[allsum.Communicator]:
    """Return a job with lossless compression off, and one with the default."""
    with mock.patch.dict(os.environ, ALLSUM_COMPRESS="off"):
        off = allsum.init()
    with mock.patch.dict(os.environ, _ON):
        return off, allsum.init()


def _noise(rank: int, size_bytes: int, dtype: Any = "float32") -> np.ndarray:
    count = size_bytes // np.dtype(dtype).itemsize
    return np.random.default_rng(rank).standard_normal(count, "float32").astype(dtype)


def _time_ways(size_bytes: int, rounds: int) -> list[float]:
    import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.

    comms = _join_twice()
    rank, slowest = comms[0].rank, slowest_on(comms[0])
    inputs = {dtype: _noise(rank, size_bytes, dtype) for dtype, _, _ in _WAYS.values()}
    samples: dict[str, list[float]] = {title: [] for title in _WAYS}
    for _ in range(1 + rounds):
        sums = {}
        for title, (dtype, lossless, compress) in _WAYS.items():
            x = sums[title] = inputs[dtype].copy()
            call = partial(comms[lossless].all_reduce, x, compress=compress)
            samples[title].append(sample(call, slowest))
    for title in ("float32", "`bf16`", "`int8`"):
        np.testing.assert_allclose(
            sums[title], sums["Off"], atol=1e-5 if title == "float32" else 0.5
        )
    return [statistics.median(each[1:]) for each in samples.values()]  # The first call also plans.


def _time_both(data: str, size_bytes: int, rounds: int) -> list[float]:
    comms = _join_twice()
    if data == "random bits":
        x = np.frombuffer(np.random.default_rng(comms[0].rank).bytes(size_bytes), "float32")
        out = np.empty((comms[0].size, len(x)), x.dtype)
        calls = [partial(comm.all_gather, x, out=out) for comm in comms]
    else:
        x = _noise(comms[0].rank, size_bytes)
        calls = [partial(comm.all_reduce, x, "avg") for comm in comms]
    for call in calls:
        call()
    return list(medians(dict(enumerate(calls)), rounds, 0.05, slowest_on(comms[0])).values())
