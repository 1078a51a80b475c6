"""Takes one rank's part in a timed, checked sample."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from allsum.lab.bench.interfaces import Interfaces
from allsum.lab.bench.libraries import Join
from allsum.lab.bench.operands import Operands
from allsum.lab.bench.timing import time_calls


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """Time `calls` calls. The library's rank i is the job's rank `order[i]`; `order[0]` is 0."""

    collective: str
    size_bytes: int
    order: tuple[int, ...]
    in_place: bool
    calls: int
    interfaces: Interfaces


class Sample(NamedTuple):
    """The time of one call, and the number of wrong elements in a result."""

    seconds: float
    wrong: int


class Sampler:
    """Serves requests in one library. `join` makes the group for an order and interfaces."""

    def __init__(self, join: Join) -> None:
        self._join = cache(join)
        self._operands = lru_cache(maxsize=1)(Operands)

    def sample(self, request: SampleRequest) -> Sample:
        """Every rank must call this with the same request."""
        group = self._join(request.order, request.interfaces)
        receiver = request.order.index(1) if group.size > 1 else 0
        operands = self._operands(
            request.collective, request.size_bytes, group.rank, group.size, receiver, group.empty
        )
        call = group.bind(operands, request.in_place) if operands.call else lambda: None
        operands.reset()
        # The second barrier finds every rank awake, so they leave it closer together.
        group.barrier()
        group.barrier()
        seconds = time_calls(call, request.calls)
        group.barrier()  # Checking must not take a core from a rank that is still being timed.
        if request.calls > 1:
            # Repeated sums in place have changed the input, so check a fresh call.
            operands.reset()
            call()
        return Sample(seconds, operands.count_wrong())
