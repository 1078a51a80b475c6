"""Whole training steps of 16 workers on emulated links: Shuffle-Exchange against exact DDP.

    python benchmarks/shuffle_speed.py [--network SHAPE] [--cases SGD:100 AdamW:100]

Prints a Markdown table. A case is an optimiser and the model's kilobytes. The script starts itself
as the ranks, and every method runs in the same processes. A figure is the slowest rank's mean over
consecutive steps, after a warm-up: forward, backward, exchange and update.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch.distributed as dist

NETWORK = "star:16@10Mbit/s,latency=5ms"
CASES = ["AdamW:50", "SGD:100", "AdamW:100", "SGD:600"]
BATCH, CYCLE = 16, 4  # Both schedules repeat within CYCLE steps.
SAMPLE_S = 1.0


def trainer(case: str, way: "dist.ProcessGroup | int | None") -> Callable[[], None]:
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


def seconds_of(step: Callable[[], None]) -> float:
    import torch
    import torch.distributed as dist

    def sample(steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        seconds = torch.tensor((time.perf_counter() - start) / steps)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    return sample(CYCLE * min(math.ceil(SAMPLE_S / CYCLE / sample(CYCLE)), 10))


def measure(case: str, exact: "dict[str, dist.ProcessGroup]") -> str:
    ways = {"alone": None, **exact, "4": 4, "2": 2}
    seconds = {name: seconds_of(trainer(case, way)) for name, way in ways.items()}
    times = (f"{each * 1e3:,.0f}" for each in seconds.values())
    gains = (
        " / ".join(f"{seconds[base] / seconds[size]:.2f}" for size in "42")
        for base in ("ring", "best")
    )
    return f"| {' | '.join([case.replace(':', ', ') + ' kB', *times, *gains])} |"


def be_rank(cases: list[str]) -> None:
    import torch.distributed as dist

    # Under Gloo, each allsum group is a job of its own, and reads the variables afresh.
    dist.init_process_group("gloo")
    os.environ["ALLSUM_ALGORITHM"] = "ring"
    ring = dist.new_group(backend="allsum")
    del os.environ["ALLSUM_ALGORITHM"]
    exact = {"gloo": dist.group.WORLD, "ring": ring, "best": dist.new_group(backend="allsum")}
    show = print if dist.get_rank() == 0 else lambda _: None
    show(
        "| Model | No exchange | DDP, Gloo | DDP, ring | DDP, allsum's best | Groups of 4 "
        f"| Groups of 2 | Gain on the ring, 4 / 2 | Gain on the best, 4 / 2 |\n{'|---' * 9}|"
    )
    for case in cases:
        show(measure(case, exact))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", default=NETWORK)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return be_rank(arguments.cases)
    print(f"Milliseconds a step on the emulated `{arguments.network}`:\n", flush=True)
    # On links this slow, an idle port would let a burst of jumbo frames through for nothing.
    launcher = ["-m", "allsum", "run", "--emulate", arguments.network, "--mtu", "1500", "--"]
    rank = [sys.executable, __file__, "--as-rank", "--cases", *arguments.cases]
    sys.exit(subprocess.run([sys.executable, *launcher, *rank]).returncode)


if __name__ == "__main__":
    main()
