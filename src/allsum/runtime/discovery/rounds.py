"""An experiment is a generator: it yields the flows of a round, and is sent their rates."""

import random
from collections.abc import Generator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from allsum.runtime.discovery.segments import Reachability, SwitchTree

T = TypeVar("T")

# The packets to time, for a rate that is good to a few percent and for one that is good to a fifth.
PRECISE, ROUGH = 24, 10


class Flow(NamedTuple):
    """Bytes from one NIC to another, as fast as they go, timed over some `packets` at least."""

    source: int
    target: int
    streams: int = 1
    packets: int = PRECISE


Experiment = Generator[list[Flow], list[float], T]
Pair = tuple[SwitchTree, SwitchTree]


def together(experiments: Sequence[Experiment[T]]) -> Experiment[list[T]]:
    """Run experiments in the same rounds, and return what each returns."""
    results: dict[int, T] = {}
    answers: dict[int, list[float] | None] = dict.fromkeys(range(len(experiments)))
    while True:
        asked = {}
        for index, answer in answers.items():
            try:
                each = experiments[index]
                asked[index] = next(each) if answer is None else each.send(answer)
            except StopIteration as stop:
                results[index] = stop.value
        if not asked:
            return [results[index] for index in range(len(experiments))]
        rates = iter((yield [flow for flows in asked.values() for flow in flows]))
        answers = {index: list(islice(rates, len(flows))) for index, flows in asked.items()}


def matchings(units: Sequence[SwitchTree], reach: Reachability) -> list[list[Pair]]:
    """Return a round robin, in a shuffled order: it pairs any two joined units once."""
    rng = random.Random(len(units))
    circle: list[SwitchTree | None] = [*rng.sample(units, len(units)), *[None] * (len(units) % 2)]
    rounds = []
    for _ in range(len(circle) - 1):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        pairs = [(a, b) for a, b in facing if a and b and nic_pairs(a, b, reach)]
        rounds.append([*pairs, *((b, a) for a, b in pairs)])
        circle.insert(1, circle.pop())
    return [pairs for pairs in rng.sample(rounds, len(rounds)) if pairs]


def nic_pairs(source: SwitchTree, target: SwitchTree, reach: Reachability) -> list[tuple[int, int]]:
    """Return pairs that keep every NIC of both units busy."""
    these, those = source.nics, target.nics
    for shift in range(len(those)):
        turns = range(max(len(these), len(those)))
        pairs = [(these[i % len(these)], those[(i + shift) % len(those)]) for i in turns]
        if usable := [pair for pair in pairs if reach.trip(*pair) is not None]:
            return usable
    return []
