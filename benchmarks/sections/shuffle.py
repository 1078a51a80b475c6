"""Shuffle-Exchange against exact DDP: the time of a step, and the quality of the model."""

import math
import os
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np

from allsum.lab.job import Cluster
from benchmarks.harness.ranks import emulated, on_ranks
from benchmarks.harness.tables import Output, RunOptions, heading, line
from benchmarks.harness.timing import Action, sample, torch_slowest

if TYPE_CHECKING:
    import torch.distributed as dist

# For each network, what its rows add to their names, and their optimisers and kilobytes.
RUNS = {
    "star:16@10Mbit/s,latency=5ms": ("", ["AdamW:50", "SGD:100", "AdamW:100", "SGD:600"]),
    "sites:4x4@100Mbit/s,uplink=10Mbit/s,uplink-latency=25ms": (", four sites", ["SGD:100"]),
}
QUICK_RUNS = {"star:4@100Mbit/s": ("", ["AdamW:50"])}
BATCH, CYCLE = 16, 4  # Both schedules repeat within CYCLE steps.
SAMPLE_S = 1.0
WAYS = ["No exchange", "DDP, Gloo", "DDP, ring", "DDP, allsum's best", "Groups of 4", "Groups of 2"]


def trainer(case: str, way: "dist.ProcessGroup | int | None") -> Action:
    """Return a step: of DDP on a process group, of groups of some size, or of one worker alone."""
    import torch
    from torch import nn

    from allsum.torch import ShuffleExchange

    name, kilobytes = case.split(":")
    width = round(math.sqrt(float(kilobytes) * 1000 / 8))
    model: nn.Module = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    options = {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=1e-3, **options)
    if isinstance(way, int):
        optimizer = ShuffleExchange(optimizer, way, model=model)
    elif way:
        model = nn.parallel.DistributedDataParallel(model, process_group=way, init_sync=False)
    batch = torch.randn(BATCH, width)

    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()

    return step


def seconds_of(step: Action) -> float:
    cycles = math.ceil(SAMPLE_S / CYCLE / sample(step, torch_slowest, CYCLE))
    return sample(step, torch_slowest, CYCLE * min(cycles, 10))


def time_cases(cases: list[str]) -> list[dict[str, float]]:
    import torch.distributed as dist

    # Under Gloo, each allsum group is a job of its own, and reads the variables afresh.
    dist.init_process_group("gloo")
    with mock.patch.dict(os.environ, ALLSUM_ALGORITHM="ring"):
        ring = dist.new_group(backend="allsum")
    exact = {"gloo": dist.group.WORLD, "ring": ring, "best": dist.new_group(backend="allsum")}
    ways = {"alone": None, **exact, "4": 4, "2": 2}
    seconds = [
        {name: seconds_of(trainer(case, way)) for name, way in ways.items()} for case in cases
    ]
    dist.destroy_process_group()
    return seconds


def speed(options: RunOptions) -> Output:
    """Shuffle-Exchange speed

    Milliseconds for a whole training step of 16 processes, each the mean of one sample of 4 to 40
    steps on the slowest rank. The network is `star:16@10Mbit/s,latency=5ms`, so 10 ms from rank to
    rank, with an MTU of 1500. The four sites are
    `sites:4x4@100Mbit/s,uplink=10Mbit/s,uplink-latency=25ms`. Each machine has one interface. The
    scale suits two cores: 100 kB here stands for 1 MB at 1 Gbit/s and 1 ms, slowed ten times.

    "DDP, ring" is allsum's ring. The paper, "Shuffle-Exchange: Enhancing Collective Communication
    Efficiency for Large Model Training" (ICDCS 2025), reports 1.97 times the speed of a ring of 16.
    These models hardly compute, and computing would dilute the gain.
    """
    yield heading("Model", *WAYS, "Gain on the ring, 4 / 2", "Gain on the best, 4 / 2")
    for network, (suffix, cases) in (QUICK_RUNS if options.quick else RUNS).items():
        # On links this slow, an idle port would let a burst of jumbo frames through at once.
        measured = on_ranks(emulated(network, mtu=1500), time_cases, cases)[0]
        for case, seconds in zip(cases, measured, strict=True):
            times = (f"{each * 1e3:,.0f}" for each in seconds.values())
            gains = (
                " / ".join(f"{seconds[base] / seconds[size]:.2f}" for size in "42")
                for base in ("ring", "best")
            )
            yield line(f"{case.replace(':', ', ')} kB{suffix}", *times, *gains)


def quality(options: RunOptions) -> Output:
    """Shuffle-Exchange quality

    16 processes train for 300 steps of 8 samples each, with warm-up and cosine decay, on three
    seeds. "Exact" is DDP, and gives held-out accuracy or perplexity. The other columns give the
    paired difference, in points of accuracy or percent of perplexity, with its standard error. "No
    correction" is plain averaging in groups of 4.

    - The CNN has two convolutions, and learns scikit-learn's digits: 1,152 to train and 645 held
      out, so one image is 0.16 points. It uses BatchNorm on even shards and GroupNorm on skewed
      ones, where each worker has two of 32 pieces sorted by label.
    - The transformer has two layers of width 32, and predicts the letters of Python's reference
      text, with clipping. Lower is better.
    - Learning rates were chosen from three, for exact training. For the transformer two tie, and
      both are shown.
    """
    from benchmarks.sections.shuffle_training import METHODS, TASKS, train_all

    yield heading("Task", *METHODS)
    tasks, workers, steps = (TASKS[3:5], 2, 3) if options.quick else (TASKS, 16, 300)
    results = on_ranks(Cluster(workers), train_all, tasks, steps)[0]
    for task, scores in zip(tasks, results, strict=True):
        is_language = task.model == "Transformer"
        yield line(task.name, *(_quality_cell(scores, method, is_language) for method in METHODS))


def _quality_cell(scores: dict[str, list[float]], method: str, is_language: bool) -> str:
    """Return exact training's mean, or a method's paired difference with its standard error."""
    if method not in scores:
        return "not run"
    ours, exact = np.array(scores[method]), np.array(scores["Exact"])
    if method == "Exact":
        return f"{exact.mean():.2f}{'' if is_language else '%'}"
    changes = 100 * (ours / exact - 1) if is_language else ours - exact
    error = changes.std(ddof=1) / math.sqrt(len(changes))
    return f"{changes.mean():+.2f} ± {error:.2f}{'%' if is_language else ''}"
