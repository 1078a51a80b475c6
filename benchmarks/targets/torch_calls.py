"""One `dist.all_reduce` on one machine. Both backends run in the same processes."""

from functools import partial

from allsum.lab.job import Cluster
from allsum.network import format_duration, format_size

from .races import KIB, MIB
from .ranks import on_ranks
from .tables import Section, heading, line, speed_up
from .timing import take_turns, torch_slowest

# The least speed-ups over Gloo, by size.
_TARGETS = {8: 15, KIB: 15, 64 * KIB: 15, MIB: 15, 16 * MIB: 4, 64 * MIB: 4}
_ROUNDS, _SAMPLE_S = 9, 0.04


def all_reduce() -> Section:
    """`dist.all_reduce` between 2 ranks of one machine"""
    yield heading("Call", "Size", "Gloo", "allsum", "Speed-up", "Target")
    for way, size, seconds in on_ranks(Cluster(2), _time_calls):
        yield line(
            way,
            format_size(size),
            *(format_duration(seconds[backend]) for backend in ("gloo", "allsum")),
            *speed_up(seconds["allsum"], seconds["gloo"], _TARGETS[size]),
        )


def _time_calls() -> list[tuple[str, int, dict[str, float]]]:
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
        for size in _TARGETS:
            x, base = torch.empty(size // 4), torch.arange(size // 4) % 4099
            for group in groups.values():
                call(x.copy_(base + dist.get_rank()), group)
                assert x.equal(2.0 * base + 1), f"wrong sum from {dist.get_backend(group)}"
            x.zero_()
            calls = {backend: partial(call, x, group) for backend, group in groups.items()}
            results.append((way, size, take_turns(calls, _ROUNDS, _SAMPLE_S, torch_slowest)))
    dist.destroy_process_group()
    return results
