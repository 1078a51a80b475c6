"""The torch backend against Gloo: a DDP step on emulated links, and one call on this machine.

    python benchmarks/ddp.py [step] [call] [--network complete:4@100Mbit/s] [--ranks 2]

Prints a Markdown table for each. The script starts itself as the ranks. Both backends run in the
same processes and take turns, sample by sample; a figure is the median of the slowest rank's times.
A sample of calls is their mean, so the stalls that Gloo has now and then count.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

BACKENDS = ("allsum", "gloo")
WIDTH, LAYERS, BATCH = 1024, 4, 8
STEP_TARGET = 2.0
CALL_BYTES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}

Action = Callable[[], object]


def race(actions: dict[str, Action], samples: int, sample_s: float) -> dict[str, float]:
    """Return each action's seconds. A sample repeats it for about `sample_s`."""

    def sample(action: Action, repeats: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        seconds = torch.tensor((time.perf_counter() - start) / repeats)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    repeats = {}
    for name, action in actions.items():
        action()
        repeats[name] = max(1, int(sample_s / sample(action, 20 if sample_s else 1)))
    rounds = [
        {name: sample(action, repeats[name]) for name, action in actions.items()}
        for _ in range(samples)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in actions}


def trainer(group: dist.ProcessGroup | None) -> tuple[nn.Module, Action]:
    """Return a wide model with a small batch, and a step of it. With no group it trains alone."""
    torch.manual_seed(0)
    layers = (layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    model: nn.Module = nn.Sequential(*layers)
    if group:
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))

    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()

    return model, step


def measure_step(groups: dict[str, dist.ProcessGroup], network: str) -> list[str]:
    trainers = {name: trainer(group) for name, group in {**groups, "alone": None}.items()}
    seconds = race({name: step for name, (_, step) in trainers.items()}, 5, 0.0)
    ours, theirs = (list(trainers[name][0].parameters()) for name in BACKENDS)
    torch.testing.assert_close(ours, theirs)
    ratio = seconds["gloo"] / seconds["allsum"]
    verdict = "met" if ratio >= STEP_TARGET else "missed"
    times = " | ".join(f"{seconds[name] * 1e3:.0f} ms" for name in ("alone", *BACKENDS))
    return [
        "| Network | Gradients | Step, no DDP | allsum | Gloo | Gloo / allsum | Target |",
        "|---|---|---|---|---|---|---|",
        f"| `{network}` | {sum(weight.nbytes for weight in ours) / 2**20:.0f} MiB | {times} "
        f"| {ratio:.2f} | {STEP_TARGET:g}: {verdict} |",
    ]


def measure_call(groups: dict[str, dist.ProcessGroup]) -> list[str]:
    ways: dict[str, Callable[[torch.Tensor, dist.ProcessGroup], object]] = {
        "blocking": lambda x, group: dist.all_reduce(x, group=group),
        "future": lambda x, group: (
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        ),
    }
    rows = ["| `all_reduce` | Size | allsum | Gloo | Gloo / allsum |", "|---|---|---|---|---|"]
    for way, call in ways.items():
        for label, size in CALL_BYTES.items():
            x, ranks = torch.empty(size // 4), dist.get_world_size()
            for group in groups.values():
                call(x.fill_(dist.get_rank()), group)
                torch.testing.assert_close(x, torch.full_like(x, ranks * (ranks - 1) / 2))
            x.zero_()
            actions = {name: lambda c=call, x=x, g=g: c(x, g) for name, g in groups.items()}
            ours, theirs = race(actions, 7, 0.05).values()
            rows.append(
                f"| {way} | {label} | {ours * 1e6:,.1f} µs | {theirs * 1e6:,.1f} µs "
                f"| {theirs / ours:.1f} |"
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help="step, call, or by default both")
    parser.add_argument("--network", default="complete:4@100Mbit/s", help="for step")
    parser.add_argument("--ranks", type=int, default=2, help="for call")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    places = {"step": ["--emulate", arguments.network], "call": ["-n", str(arguments.ranks)]}
    if unknown := set(arguments.sections) - set(places):
        parser.error(f"unknown section {unknown.pop()!r}; choose from step and call")

    if not arguments.as_rank:
        for section in arguments.sections or places:
            launcher = [sys.executable, "-m", "allsum", "run", *places[section], "--"]
            rank = [sys.executable, __file__, section, "--network", arguments.network, "--as-rank"]
            if status := subprocess.run(launcher + rank).returncode:
                sys.exit(status)
        return

    dist.init_process_group("allsum")
    groups = {name: dist.new_group(backend=name) for name in BACKENDS}
    stepping = arguments.sections == ["step"]
    rows = measure_step(groups, arguments.network) if stepping else measure_call(groups)
    if dist.get_rank() == 0:
        print(*rows, "", sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
