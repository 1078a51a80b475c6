"""The torch backend against Gloo. Both run in the same processes, which are not pinned."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

from allsum.lab.bench.interfaces import Interfaces, interface_choices
from allsum.lab.job import Cluster
from allsum.network import format_duration, format_size
from benchmarks.harness.ranks import on_ranks, shared_with_peers
from benchmarks.harness.tables import Output, RunOptions, heading, line, speed_up
from benchmarks.harness.timing import Action, medians, torch_slowest
from benchmarks.sections.machine import SIZES

_BATCH_SHAPE, _CLASSES = (32, 3, 32, 32), 10
# The network, or None for 2 ranks of this machine, and the steps to time.
_DDP_RUNS = [
    (None, 21),
    ("complete:4@100Mbit/s", 3),
    ("rails:4x2@100Mbit/s", 3),
    ("complete:4@1Gbit/s", 5),
]


def all_reduce(options: RunOptions) -> Output:
    """The torch backend

    One `dist.all_reduce` between 2 ranks of one machine: blocking, or asynchronous and then
    awaited. Both backends take turns in the same processes, which are not pinned. Medians of 9
    samples.
    """
    yield heading("Call", "Size", "Gloo", "allsum", "Speed-up")
    results = on_ranks(Cluster(2), _time_calls, options.cases(SIZES), options.rounds(9))[0]
    for way, size, seconds in results:
        times = (format_duration(seconds[backend]) for backend in ("gloo", "allsum"))
        yield line(way, format_size(size), *times, speed_up(seconds["allsum"], seconds["gloo"]))


def _time_calls(sizes: Sequence[int], rounds: int) -> list[tuple[str, int, dict[str, float]]]:
    import torch
    import torch.distributed as dist

    ways = {
        "blocking": lambda x, group: dist.all_reduce(x, group=group),
        "`wait()`": lambda x, group: dist.all_reduce(x, group=group, async_op=True).wait(),
        "`get_future().wait()`": lambda x, group: (
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        ),
    }
    dist.init_process_group("allsum")
    groups = {backend: dist.new_group(backend=backend) for backend in ("allsum", "gloo")}
    results = []
    for way, call in ways.items():
        for size in sizes:
            x, base = torch.empty(size // 4), torch.arange(size // 4) % 4099
            for group in groups.values():
                call(x.copy_(base + dist.get_rank()), group)
                assert x.equal(2.0 * base + 1), f"wrong sum from {dist.get_backend(group)}"
            x.zero_()
            calls = {backend: partial(call, x, group) for backend, group in groups.items()}
            results.append((way, size, medians(calls, rounds, 0.04, torch_slowest)))
    dist.destroy_process_group()
    return results


def ddp(options: RunOptions) -> Output:
    """DDP training

    Whole steps of ResNet-18 on processors: forward, backward with the all-reduces, and SGD with
    momentum, on 32 random images of 32 by 32 pixels a rank. Each backend trains a copy in the same
    processes, and their first gradients must agree. Another copy exchanges nothing, and "most
    possible" is its speed-up over Gloo. Gloo is shown on its best choice of interfaces; with
    several, a hook cuts each bucket into a concurrent call for each. Medians of 3 to 21 steps.
    """
    yield heading("Where", "No exchange", "Gloo", "allsum", "Most possible", "Speed-up")
    for network, steps in [("rails:2x2@1Gbit/s", 1)] if options.quick else _DDP_RUNS:
        cluster = shared_with_peers(network) if network else Cluster(2)
        alone_s, own_s, *gloo = on_ranks(cluster, _time_steps, steps, interface_choices(cluster))[0]
        yield line(
            f"`{network}`" if network else "one machine, 2 ranks",
            *map(format_duration, (alone_s, min(gloo), own_s)),
            speed_up(alone_s, min(gloo)),
            speed_up(own_s, min(gloo)),
        )


def _time_steps(rounds: int, choices: Sequence[Interfaces]) -> list[float]:
    """Return a step's seconds with no exchange, under allsum, and under Gloo for each choice."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("allsum")
    models = [_resnet(), data_parallel(_resnet(), dist.new_group(backend="allsum"))]
    models += [data_parallel_on_gloo(_resnet(), choice) for choice in choices]
    steps, gradients = [_training_step(model) for model in models], []
    for model, step in zip(models, steps, strict=True):
        step()
        gradients.append([weight.grad.clone() for weight in model.parameters()])
        step()  # DDP lays its buckets out afresh for the second step.
    for from_gloo in gradients[2:]:
        torch.testing.assert_close(gradients[1], from_gloo)
    seconds = medians(dict(enumerate(steps)), rounds, 0.0, torch_slowest)
    dist.destroy_process_group()
    return list(seconds.values())


def data_parallel(model: Any, group: Any) -> Any:
    from torch.nn.parallel import DistributedDataParallel

    options = {"init_sync": False, "gradient_as_bucket_view": True}
    return DistributedDataParallel(model, process_group=group, **options)


def data_parallel_on_gloo(model: Any, choice: Interfaces) -> Any:
    """Gloo runs a call on one interface, so with several each bucket becomes a call for each."""
    import torch
    import torch.distributed as dist

    names = choice[dist.get_rank()]
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=names):
        group = dist.new_group(backend="gloo")

    def average_in_pieces(count, bucket):
        whole = bucket.buffer().div_(group.size())
        works = [dist.all_reduce(piece, group=group, async_op=True) for piece in whole.chunk(count)]
        return torch.futures.collect_all([work.get_future() for work in works]).then(
            lambda _: whole
        )

    model = data_parallel(model, group)
    if "," in names:
        model.register_comm_hook(names.count(",") + 1, average_in_pieces)
    return model


def _resnet() -> Any:
    import torch

    from benchmarks.sections.resnet import resnet18

    torch.manual_seed(0)
    return resnet18(_CLASSES)


def _training_step(model: Any) -> Action:
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    random = torch.Generator().manual_seed(torch.distributed.get_rank())

    def step() -> None:
        images = torch.randn(_BATCH_SHAPE, generator=random)
        labels = torch.randint(_CLASSES, _BATCH_SHAPE[:1], generator=random)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
