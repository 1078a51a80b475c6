"""Whole training steps of 16 workers on emulated links: Shuffle-Exchange against exact DDP.

    python benchmarks/shuffle_speed.py [--network SHAPE] [--cases SGD:100 AdamW:100]

Prints a Markdown table. A case is an optimiser and the model's kilobytes. Every method runs in the
same processes. A figure is the slowest rank's mean over consecutive steps, after a warm-up:
forward, backward, exchange and update.
"""

import argparse
import math
import os
from typing import TYPE_CHECKING

from targets.races import emulated
from targets.ranks import on_ranks
from targets.tables import heading, line
from targets.timing import Action, sample, torch_slowest

if TYPE_CHECKING:
    import torch.distributed as dist

NETWORK = "star:16@10Mbit/s,latency=5ms"
CASES = ["AdamW:50", "SGD:100", "AdamW:100", "SGD:600"]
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
    cycles = math.ceil(SAMPLE_S / CYCLE / sample(step, CYCLE, torch_slowest))
    return sample(step, CYCLE * min(cycles, 10), torch_slowest)


def time_cases(cases: list[str]) -> list[dict[str, float]]:
    import torch.distributed as dist

    # Under Gloo, each allsum group is a job of its own, and reads the variables afresh.
    dist.init_process_group("gloo")
    os.environ["ALLSUM_ALGORITHM"] = "ring"
    ring = dist.new_group(backend="allsum")
    del os.environ["ALLSUM_ALGORITHM"]
    exact = {"gloo": dist.group.WORLD, "ring": ring, "best": dist.new_group(backend="allsum")}
    ways = {"alone": None, **exact, "4": 4, "2": 2}
    seconds = [
        {name: seconds_of(trainer(case, way)) for name, way in ways.items()} for case in cases
    ]
    dist.destroy_process_group()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", default=NETWORK)
    parser.add_argument("--cases", nargs="+", default=CASES)
    arguments = parser.parse_args()
    print(f"Milliseconds a step on the emulated `{arguments.network}`:\n", flush=True)
    # On links this slow, an idle port would let a burst of jumbo frames through for nothing.
    measured = on_ranks(emulated(arguments.network, mtu=1500), time_cases, arguments.cases)
    print(heading("Model", *WAYS, "Gain on the ring, 4 / 2", "Gain on the best, 4 / 2"))
    for case, seconds in zip(arguments.cases, measured, strict=True):
        times = (f"{each * 1e3:,.0f}" for each in seconds.values())
        gains = (
            " / ".join(f"{seconds[base] / seconds[size]:.2f}" for size in "42")
            for base in ("ring", "best")
        )
        print(line(case.replace(":", ", ") + " kB", *times, *gains))


if __name__ == "__main__":
    main()
