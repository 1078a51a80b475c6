"""Shuffle-Exchange against exact DDP: time, memory, and the quality of the model."""

import math
import os
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np

from allsum.lab.job import Cluster
from allsum.network import format_duration
from benchmarks.harness.ranks import emulated, on_ranks, shared_with_peers
from benchmarks.harness.tables import Output, RunOptions, heading, line, network_label, speed_up
from benchmarks.harness.timing import Action, sample

if TYPE_CHECKING:
    import torch.distributed as dist

# For each network, what its rows add to their names, and their optimisers and kilobytes.
RUNS = {
    "star:16@10Mbit/s,latency=5ms": ("", ["AdamW:50", "SGD:100", "AdamW:100", "SGD:600"]),
    "sites:4x4@100Mbit/s,uplink=10Mbit/s,uplink-latency=25ms": (", four sites", ["SGD:100"]),
}
QUICK_RUNS = {"star:4@100Mbit/s": ("", ["AdamW:50"])}
BATCH, CYCLE = 16, 4  # Both schedules repeat within CYCLE steps.
SAMPLE_S = 2.5
WAYS = ["No exchange", "DDP, Gloo", "DDP, ring", "DDP, allsum's best", "Groups of 4", "Groups of 2"]

FINE_TUNING_NETWORK = "star:4@280Mbit/s"
SLOW_NETWORKS = ["star:4@250Mbit/s", "sites:2x2@1Gbit/s,uplink=200Mbit/s"]
COMPRESSED = {"ALLSUM_COMPRESS": "auto", "OMP_NUM_THREADS": "1"}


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


def seconds_of(step: Action, group: "dist.ProcessGroup") -> float:
    """`group` starts each sample. Ranks would leave a call of Gloo's ring a whole step apart."""
    import torch
    import torch.distributed as dist

    def slowest(seconds: float) -> float:
        dist.all_reduce(longest := torch.tensor(seconds), dist.ReduceOp.MAX, group)
        return float(longest)

    sample(step, slowest, CYCLE)  # Each group plans at its first call.
    samples: list[float] = []
    while CYCLE * sum(samples) < SAMPLE_S and len(samples) < 9:
        samples.append(sample(step, slowest, CYCLE))
    return float(np.median(samples))


def time_cases(cases: list[str]) -> list[dict[str, float]]:
    import torch.distributed as dist

    # Under Gloo, each allsum group is a job of its own, and reads the variables afresh.
    dist.init_process_group("gloo")
    with mock.patch.dict(os.environ, ALLSUM_ALGORITHM="ring"):
        ring = dist.new_group(backend="allsum")
    exact = {"gloo": dist.group.WORLD, "ring": ring, "best": dist.new_group(backend="allsum")}
    ways = {"alone": None, **exact, "4": 4, "2": 2}
    seconds = [
        {name: seconds_of(trainer(case, way), exact["best"]) for name, way in ways.items()}
        for case in cases
    ]
    dist.destroy_process_group()
    return seconds


def speed(options: RunOptions) -> Output:
    """Shuffle-Exchange speed

    Milliseconds for a whole training step of 16 processes, each the median of 1 to 9 samples of 4
    steps on the slowest rank. The network is `star:16@10Mbit/s,latency=5ms`, so 10 ms from rank to
    rank, with an MTU of 1500. The four sites are
    `sites:4x4@100Mbit/s,uplink=10Mbit/s,uplink-latency=25ms`, where groups stay inside a site
    for three steps of four. Each machine has one interface. The
    scale suits two cores: 100 kB here stands for 1 MB at 1 Gbit/s and 1 ms, slowed ten times.

    "DDP, ring" is allsum's ring. The paper, "Shuffle-Exchange: Enhancing Collective Communication
    Efficiency for Large Model Training" (ICDCS 2025), reports 1.97 times the speed of a ring of 16.
    These models hardly compute, and computing would dilute the gain. Between runs, allsum's best
    DDP takes 206 to 336 ms on SGD with 100 kB, and 111 to 181 ms at four sites. At the upper end,
    those rows overstate the gain on it.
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


def fine_tuning(options: RunOptions) -> Output:
    """Shuffle-Exchange fine-tuning

    Four ranks on `star:4@280Mbit/s` fine-tune the pretrained BERT of
    [DDP with compression](#ddp-with-compression), which has 22 MB of trained parameters. Each takes
    40 passages of 24 tokens a step, under fused AdamW, with a rate that falls from 1e-3 to 0 over
    36 steps. All start alike and draw the same batches, from one seed. The links' rate was chosen
    so that Gloo's all-reduce takes about as long as computing. The ranks share two cores, which
    also move the bytes. Shuffle-Exchange has groups of 2. DDP has `gradient_as_bucket_view`, and
    buckets of 2 MB unless its row says otherwise. These settings were fixed before the run. The
    learning rate is the best of four for exact training of another BERT of this shape, on other
    text and with smaller batches.

    The weights are copied every 4 steps, and judged afterwards on 400 held-out passages. For
    Shuffle-Exchange they are the replicas' mean. The goal is 1% above the least loss that "DDP,
    Gloo" has in 20 steps. Exact rows stop there, and the others may take all 36. The steps and the
    time to the goal are interpolated, and the time includes one `synchronize()`.

    The paper reports 1.97 times the speed of a ring. Where computing and communicating take equally
    long, hiding all communication gains 2 on a DDP that overlaps nothing. With torch's default
    buckets, nearly all of this model is sent after the backward pass. With small ones DDP hides
    much of it too. A step's time varies by a tenth or more between runs.
    """
    from benchmarks.sections import shuffle_fine_tuning as runs
    from benchmarks.sections.fine_tuning import fetch

    cluster = shared_with_peers(FINE_TUNING_NETWORK)
    settings = runs.Settings(*((2, 8, 1, 1, 2) if options.quick else (40, 400, 4, 20, 36)))
    alone, curves = on_ranks(cluster, runs.train_all, fetch(), settings, variables=COMPRESSED)[0]
    yield heading(*alone, caption="The parts of a step, each by itself:")
    yield line(*map(format_duration, alone.values()))
    goal = 1.01 * min(curves[runs.GLOO].losses)
    reached = {name: curve.reaches(goal) for name, curve in curves.items()}
    bases = reached[runs.DEFAULT_GLOO], reached[runs.GLOO]
    losses = f"Loss after {settings.steps} steps", f"After {settings.cap}"
    gains = "Speed-up on default Gloo", "On Gloo"
    columns = "Exchange", "Step", *losses, f"Steps to {goal:.4f}", "Time", *gains
    for caption, lossy in [("Lossless:", False), ("Lossy:", True)]:
        yield heading(*columns, caption=caption)
        for name in (name for name, way in runs.WAYS.items() if bool(way.compress) == lossy):
            curve, own = curves[name], reached[name]
            yield line(
                name,
                format_duration(curve.seconds[-1] / curve.steps[-1]),
                f"{curve.losses[curve.steps.index(settings.steps)]:.4f}",
                "not run" if runs.WAYS[name].is_exact else f"{curve.losses[-1]:.4f}",
                *((f"{own[0]:.1f}", f"{own[1]:.1f} s") if own else ["not reached"] * 2),
                *(speed_up(own[1], base[1]) if own and base else "none" for base in bases),
            )


def slow_links(options: RunOptions) -> Output:
    """Shuffle-Exchange on slow links

    A step of [the same fine-tuning](#shuffle-exchange-fine-tuning), lossless, with 16 passages, so
    that communicating takes about three times as long as computing. Each is the mean of 4 steps,
    after 4 to warm up. At two sites one step in four crosses, and the loss was not measured.
    """
    from benchmarks.sections import shuffle_fine_tuning as runs
    from benchmarks.sections.fine_tuning import fetch

    yield heading("Network", *runs.COMPARED, "With overlap, on Gloo", "On allsum's DDP")
    arguments = fetch(), *((1, 1, 2) if options.quick else (4, 4, 16))
    for network in options.cases(SLOW_NETWORKS, 1):
        cluster = shared_with_peers(network)
        seconds = on_ranks(cluster, runs.time_steps, *arguments, variables=COMPRESSED)[0]
        gains = (speed_up(seconds[-1], exact_s) for exact_s in seconds[:2])
        yield line(network_label(network), *map(format_duration, seconds), *gains)


def memory(options: RunOptions) -> Output:
    """Shuffle-Exchange memory

    The peak resident memory of the larger of two ranks on one machine, in new processes for each
    row. They train all of distilgpt2 (328 MB) with torch's default AdamW, for three steps of 128
    tokens, and Shuffle-Exchange then calls `synchronize()`.
    """
    from benchmarks.sections import shuffle_memory as runs

    yield heading("Exchange", "Peak", "Against DDP")
    folder, peaks = runs.fetch(), []
    for name in options.cases(runs.WAYS, -1):
        peaks.append(max(on_ranks(Cluster(2), runs.peak_bytes, folder, name)))
        yield line(name, f"{peaks[-1] / 1e9:.2f} GB", f"{peaks[-1] / peaks[0]:.2f}")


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
