"""Slurm's lists of hosts, such as `n[001-004,007],m1`."""

import itertools
import math
import re

from allsum.errors import InputError
from allsum.network.documents import show
from allsum.network.model import HOST_RANGE, MAX_NODES

_MAX_NAME = 255


def split_items(text: str, separators: str = ",") -> list[str]:
    """Split at the separators that lie outside brackets."""
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise InputError(f"the brackets in {show(text)} do not pair up")
    items = (
        match[0].strip() for match in re.finditer(rf"(?:\[[^\]]*\]|[^\[{separators}])++", text)
    )
    return [item for item in items if item]


def expand(text: str, slurm_order: bool = False) -> list[str]:
    """Return the names in a list, with their padding. They are counted before they are made.

    The last range of a name varies fastest, and the first slowest. With `slurm_order`, the ranges
    before the last vary as Slurm has them: the first fastest.
    """
    names: list[str] = []
    for item in split_items(text, r",;\s"):
        parts = re.split(r"\[([^\]]*)\]", item)
        groups = [[_span(span, item) for span in part.split(",")] for part in parts[1::2]]
        longest = sum(map(len, parts[::2])) + sum(max(w for _, w in group) for group in groups)
        if longest > _MAX_NAME:
            raise InputError(f"{show(item)} makes names of over {_MAX_NAME} characters")
        count = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if len(names) + count > MAX_NODES:
            raise InputError(f"{show(text)} names too many nodes: the limit is {MAX_NODES:,}")
        choices = [[part] for part in parts]
        choices[1::2] = (
            [f"{number:0{width}}" for numbers, width in group for number in numbers]
            for group in groups
        )
        # The last two parts are the last range and the text after it.
        step = -1 if slurm_order else 1
        heads = ("".join(head[::step]) for head in itertools.product(*choices[:-2][::step]))
        names.extend(map("".join, itertools.product(heads, *choices[-2:])))
    return names


def expand_name(name: str) -> list[str]:
    """Expand a name that holds a range, as `n[1-4]` does. Others, `gpu[0]` too, stay as written."""
    return expand(name) if "[" in name and HOST_RANGE.search(name) else [name]


def link_ends(source: str, target: str) -> list[tuple[str, str]]:
    """Return the ends of each link that is meant, if one end is a range of hosts."""
    sources, targets = expand_name(source), expand_name(target)
    if len(sources) > 1 and len(targets) > 1:
        raise InputError(
            f"{show(source)} and {show(target)} are both ranges, which could be joined in pairs "
            "or all to all; use a range at one end only"
        )
    return list(itertools.product(sources, targets))


def _span(text: str, item: str) -> tuple[range, int]:
    """Return the numbers in `7` or `001-004`, and the width to pad them to."""
    match = re.fullmatch(r"([0-9]{1,18})(?: ?[-\N{EN DASH}] ?([0-9]{1,18}))?", text.strip())
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise InputError(f"{show(text)} in {show(item)} is not a number or a rising range")
    return range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])
