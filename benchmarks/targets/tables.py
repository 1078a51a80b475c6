"""Markdown tables, and the verdicts in them."""

from collections.abc import Iterator

from allsum.report.svg import Figure

Section = Iterator[str | Figure]


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def heading(*cells: str) -> str:
    return f"{line(*cells)}\n{'|---' * len(cells)}|"


def verdict(value: float, least: float | None) -> str:
    if least is None:
        return ""
    return f"{least:g}, {'met' if value >= least else '**missed**'}"


def speed_up(ours_s: float, theirs_s: float, least: float | None) -> tuple[str, str]:
    """Return the cells of a speed-up and of its target."""
    ratio = theirs_s / ours_s
    return f"{ratio:.{2 if ratio < 10 else 1}f}", verdict(ratio, least)
