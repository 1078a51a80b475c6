"""Runs each case in every library, in turns, and turns the samples into rows."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from allsum.lab.bench.reference import Reference
from allsum.lab.bench.sampler import Sample, SampleRequest
from allsum.lab.bench.settings import RING_COLLECTIVES, BenchSettings, bus_factor, usable_size
from allsum.lab.bench.timing import interleave

_SAMPLE_SECONDS = 0.02
# An idle link lets a short burst through at once, which must stay a small part of a sample.
_SAMPLE_SECONDS_ON_LINKS = 0.1
# Where the links make a call last this long, a peer warms up on a small one.
_LONG_CALL_SECONDS = 0.25
_SMALL_WARM_UP_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class LibrarySetup:
    """One library in one set-up. `sample` returns every rank's answer to a request.

    Set-ups of one `library` share a row, which shows the fastest.
    """

    library: str
    sample: Callable[[SampleRequest], Sequence[Sample]]
    note: str = ""
    interfaces: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class BenchRow:
    """One library at one size. Sizes are bytes, times seconds, and rates bytes per second.

    `share` is `algbw` over `tree_bound`. `variant` says how the library was at its best.
    """

    library: str
    collective: str
    ranks: int
    size: int
    time: float
    algbw: float
    busbw: float
    wrong: int
    tree_bound: float | None
    share: float | None
    variant: str
    samples: int


@dataclass(slots=True)
class _Variant:
    """One way of calling one set-up, and the most wrong elements that it has given."""

    setup: LibrarySetup
    order: tuple[int, ...]
    in_place: bool
    note: str
    wrong: int = 0

    def run(self, collective: str, size_bytes: int, calls: int) -> float:
        """Return the slowest rank's time for one call."""
        interfaces = self.setup.interfaces
        request = SampleRequest(
            collective, size_bytes, self.order, self.in_place, calls, interfaces
        )
        samples = self.setup.sample(request)
        self.wrong = max(self.wrong, sum(sample.wrong for sample in samples))
        return max(sample.seconds for sample in samples)


def run_cases(
    setups: Sequence[LibrarySetup], reference: Reference, settings: BenchSettings
) -> Iterator[BenchRow]:
    """Yield a row for each collective, size and library, as soon as it is known."""
    sample_seconds = _SAMPLE_SECONDS_ON_LINKS if reference.has_links else _SAMPLE_SECONDS
    for collective, size_bytes in settings.cases(reference.ranks):
        variants = [each for one in setups for each in _variants(one, collective, reference)]
        libraries = [variant.setup.library for variant in variants]
        for variant, library in zip(variants, libraries, strict=True):
            variant.run(collective, _warm_up_bytes(library, collective, size_bytes, reference), 1)
        samplers = [partial(variant.run, collective, size_bytes) for variant in variants]
        times = interleave(samplers, settings.rounds, sample_seconds, settings.seconds)
        measured = list(zip(variants, times, strict=True))
        for library in dict.fromkeys(libraries):
            own = [pair for pair in measured if pair[0].setup.library == library]
            yield _row(own, collective, size_bytes, reference)


def _warm_up_bytes(library: str, collective: str, size_bytes: int, reference: Reference) -> int:
    """allsum plans each class of sizes on first use. A peer has only its connections to make."""
    is_long = size_bytes > _LONG_CALL_SECONDS * reference.bounds.get(collective, math.inf)
    if library.startswith("allsum") or not is_long:
        return size_bytes
    return usable_size(collective, min(size_bytes, _SMALL_WARM_UP_BYTES), reference.ranks)


def _variants(setup: LibrarySetup, collective: str, reference: Reference) -> Iterator[_Variant]:
    if setup.library.endswith("-ring") and collective not in RING_COLLECTIVES:
        return
    buffers = {"": False}
    if setup.library.startswith("mpi") and collective in ("all-reduce", "reduce"):
        # Over shaped links the choice makes no measurable difference.
        buffers = {"": True} if reference.has_links else {"in place": True, "out of place": False}
    for order_note, order in _orders(setup.library, reference).items():
        for buffer_note, in_place in buffers.items():
            note = ", ".join(filter(None, (order_note, buffer_note, setup.note)))
            yield _Variant(setup, order, in_place, note)


def _orders(library: str, reference: Reference) -> dict[str, tuple[int, ...]]:
    """Return the rank orders worth trying, by their notes."""
    given = tuple(range(reference.ranks))
    if library.startswith("allsum"):
        return {"": given}
    notes = {reference.ring: "ring order"}
    if reference.has_one_way_links:
        # Which way round the data goes depends on the library and the collective.
        notes.setdefault((0, *reference.ring[:0:-1]), "reversed ring order")
    if library != "mpi-ring":
        notes.setdefault(given, "given order")  # It may suit trees and butterflies better.
    return {"": given} if set(notes) == {given} else {note: order for order, note in notes.items()}


def _row(
    measured: Sequence[tuple[_Variant, list[float]]],
    collective: str,
    size_bytes: int,
    reference: Reference,
) -> BenchRow:
    best, times = min(measured, key=lambda pair: statistics.median(pair[1]))
    seconds = statistics.median(times)
    rate = size_bytes / seconds
    bound = reference.bounds.get(collective)
    return BenchRow(
        library=best.setup.library,
        collective=collective,
        ranks=reference.ranks,
        size=size_bytes,
        time=seconds,
        algbw=rate,
        busbw=rate * bus_factor(collective, reference.ranks),
        wrong=max(variant.wrong for variant, _ in measured),
        tree_bound=bound,
        share=rate / bound if bound else None,
        variant=best.note,
        samples=len(times),
    )
