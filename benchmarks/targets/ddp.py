"""Whole steps of DDP training: forward, backward with the all-reduces, and SGD with momentum.

The model is ResNet-18, on random batches of CIFAR-10's shape. Both backends train a copy in the
same processes, and a third copy trains with no exchange at all, which no backend can beat.
"""

from typing import Any

from allsum.lab.job import Cluster
from allsum.network import format_duration

from .races import emulated
from .ranks import on_ranks
from .tables import Section, heading, line, speed_up
from .timing import Action, take_turns, torch_slowest

_BATCH_SHAPE, _CLASSES = (32, 3, 32, 32), 10
# The network, or None for 2 ranks of this machine; the steps to time; the least speed-up.
_RUNS = [(None, 21, 1), ("complete:4@100Mbit/s", 3, 2), ("complete:4@1Gbit/s", 5, 2)]


def training() -> Section:
    """A step of ResNet-18 under DDP, with 32 images of 32 by 32 pixels on each rank"""
    yield heading("Where", "No exchange", "Gloo", "allsum", "Most possible", "Speed-up", "Target")
    for network, steps, least in _RUNS:
        seconds = on_ranks(emulated(network) if network else Cluster(2), _time_steps, steps)
        yield line(
            f"`{network}`" if network else "one machine, 2 ranks",
            *(format_duration(seconds[name]) for name in ("alone", "gloo", "allsum")),
            f"{seconds['gloo'] / seconds['alone']:.2f}",
            *speed_up(seconds["allsum"], seconds["gloo"], least),
        )


def _time_steps(rounds: int) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("allsum")
    groups = {backend: dist.new_group(backend=backend) for backend in ("allsum", "gloo")}
    gradients, steps = {}, {}
    for name, group in {**groups, "alone": None}.items():
        model, steps[name] = _trainer(group)
        steps[name]()
        gradients[name] = [weight.grad.clone() for weight in model.parameters()]
        steps[name]()  # DDP lays its buckets out afresh for the second step.
    torch.testing.assert_close(gradients["allsum"], gradients["gloo"])
    seconds = take_turns(steps, rounds, 0.0, torch_slowest)
    dist.destroy_process_group()
    return seconds


def _trainer(group: Any) -> tuple[Any, Action]:
    """Return a model and a step of it. With no group it trains alone."""
    import torch
    from torch import nn

    from .resnet import resnet18

    torch.manual_seed(0)
    model = resnet18(_CLASSES)
    if group:
        model = nn.parallel.DistributedDataParallel(
            model, process_group=group, init_sync=False, gradient_as_bucket_view=True
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    random = torch.Generator().manual_seed(torch.distributed.get_rank())

    def step() -> None:
        images = torch.randn(_BATCH_SHAPE, generator=random)
        labels = torch.randint(_CLASSES, _BATCH_SHAPE[:1], generator=random)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return model, step
