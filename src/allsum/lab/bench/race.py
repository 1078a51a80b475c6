"""Interleaves the contenders' samples and turns them into rows."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from allsum.lab.bench.course import Course
from allsum.lab.bench.sampler import Request, Sample
from allsum.lab.bench.settings import RING_COLLECTIVES, Settings, bus_factor, usable_size

_SAMPLE_SECONDS = 0.02
# An idle link lets a short burst through at once, which must stay a small part of a sample.
_SAMPLE_SECONDS_ON_LINKS = 0.1
# Where the links make a call last this long, a peer warms up on a small one.
_LONG_CALL_SECONDS = 0.25
_SMALL_WARM_UP_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Contender:
    """One library in one set-up. `sample` returns every rank's answer to a request.

    Contenders of one `library` share a row, which shows the fastest.
    """

    library: str
    sample: Callable[[Request], Sequence[Sample]]
    note: str = ""
    interfaces: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Row:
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
class _Entry:
    """One way of calling one contender, and what has been measured of it."""

    contender: Contender
    order: tuple[int, ...]
    in_place: bool
    variant: str
    calls: int = 1
    wrong: int = 0
    spent_seconds: float = 0.0
    times: list[float] = field(default_factory=list)

    def run(self, collective: str, size_bytes: int) -> float:
        """Return the slowest rank's time for one call."""
        interfaces = self.contender.interfaces
        request = Request(collective, size_bytes, self.order, self.in_place, self.calls, interfaces)
        samples = self.contender.sample(request)
        self.wrong = max(self.wrong, sum(sample.wrong for sample in samples))
        return max(sample.seconds for sample in samples)

    def record(self, seconds: float, wanted_seconds: float) -> None:
        """Keep a sample if it was long enough to trust, and size the next one by it."""
        if seconds * self.calls >= wanted_seconds / 2:
            self.times.append(seconds)
            self.spent_seconds += seconds * self.calls
        self.calls = math.ceil(wanted_seconds / max(seconds, 1e-7))


def race(contenders: Sequence[Contender], course: Course, settings: Settings) -> Iterator[Row]:
    """Yield a row for each collective, size and library, as soon as it is known."""
    wanted_seconds = _SAMPLE_SECONDS_ON_LINKS if course.has_links else _SAMPLE_SECONDS
    for collective, size_bytes in settings.cases(course.ranks):
        entries = [entry for one in contenders for entry in _entries(one, collective, course)]
        for entry in entries:
            library = entry.contender.library
            entry.run(collective, _warm_up_bytes(library, collective, size_bytes, course))
        while unfinished := [
            entry
            for entry in entries
            if len(entry.times) < settings.rounds and entry.spent_seconds < settings.seconds
        ]:
            for entry in unfinished:
                entry.record(entry.run(collective, size_bytes), wanted_seconds)
        for library in dict.fromkeys(entry.contender.library for entry in entries):
            own = [entry for entry in entries if entry.contender.library == library]
            yield _row(own, collective, size_bytes, course)


def _warm_up_bytes(library: str, collective: str, size_bytes: int, course: Course) -> int:
    """allsum plans each class of sizes on first use. A peer has only its connections to make."""
    is_long = size_bytes > _LONG_CALL_SECONDS * course.bounds.get(collective, math.inf)
    if library.startswith("allsum") or not is_long:
        return size_bytes
    return usable_size(collective, min(size_bytes, _SMALL_WARM_UP_BYTES), course.ranks)


def _entries(contender: Contender, collective: str, course: Course) -> Iterator[_Entry]:
    if contender.library.endswith("-ring") and collective not in RING_COLLECTIVES:
        return
    placings = {"": False}
    if contender.library.startswith("mpi") and collective in ("all-reduce", "reduce"):
        # Over links the choice is lost in the time on the wire.
        placings = {"": True} if course.has_links else {"in place": True, "out of place": False}
    for order_note, order in _orders(contender.library, course).items():
        for placing_note, in_place in placings.items():
            variant = ", ".join(filter(None, (order_note, placing_note, contender.note)))
            yield _Entry(contender, order, in_place, variant)


def _orders(library: str, course: Course) -> dict[str, tuple[int, ...]]:
    """Return the rank orders worth trying, by their notes."""
    given = tuple(range(course.ranks))
    if library.startswith("allsum"):
        return {"": given}
    notes = {course.ring: "ring order"}
    if course.has_one_way_links:
        # Which way round the data goes depends on the library and the collective.
        notes.setdefault((0, *course.ring[:0:-1]), "reversed ring order")
    if library != "mpi-ring":
        notes.setdefault(given, "given order")  # It may suit trees and butterflies better.
    return {"": given} if set(notes) == {given} else {note: order for order, note in notes.items()}


def _row(entries: Sequence[_Entry], collective: str, size_bytes: int, course: Course) -> Row:
    best = min(entries, key=lambda entry: statistics.median(entry.times))
    seconds = statistics.median(best.times)
    rate = size_bytes / seconds
    bound = course.bounds.get(collective)
    return Row(
        library=best.contender.library,
        collective=collective,
        ranks=course.ranks,
        size=size_bytes,
        time=seconds,
        algbw=rate,
        busbw=rate * bus_factor(collective, course.ranks),
        wrong=max(entry.wrong for entry in entries),
        tree_bound=bound,
        share=rate / bound if bound else None,
        variant=best.variant,
        samples=len(best.times),
    )
