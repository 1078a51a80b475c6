"""What a section is, and the Markdown tables that it yields.

A section is a generator of lines and perhaps a plot. Its docstring goes into RESULTS.md: the first
line as the heading, and the rest as the method.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from allsum.report.svg import Figure

KIB, MIB = 1 << 10, 1 << 20

_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class RunOptions:
    """A `quick` run only checks that a section works. `matrices` is a folder of .mtx files."""

    quick: bool = False
    matrices: Path | None = None

    def cases(self, items: Iterable[_Item], quick_index: int = 0) -> list[_Item]:
        """Return all items, or in a quick run just one."""
        items = list(items)
        return [items[quick_index]] if self.quick else items

    def rounds(self, count: int) -> int:
        """Return `count`, or in a quick run 1."""
        return 1 if self.quick else count


Output = Iterator[str | Figure]
Section = Callable[[RunOptions], Output]


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*cells: str, caption: str = "") -> str:
    """Return the head of a table. Each of a section's several tables needs a `caption`."""
    return f"\n{caption}\n\n" * bool(caption) + f"{line(*cells)}\n{'|---' * len(cells)}|"


def speed_up(ours_s: float, theirs_s: float) -> str:
    ratio = theirs_s / ours_s
    return f"{ratio:.{2 if ratio < 10 else 1}f}"


def span(numbers: Iterable[str]) -> str:
    """Return "least to greatest", or one number if they are the same."""
    least, *_, greatest = sorted(2 * list(numbers), key=float)
    return least if least == greatest else f"{least} to {greatest}"


def network_label(source: str | Path) -> str:
    return f"`{source.name if isinstance(source, Path) else source}`"
