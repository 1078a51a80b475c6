"""Connected sets."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def components(items: Sequence[T], pairs: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Return the sets that `pairs` join, keeping the order of `items`."""
    above = {item: item for item in items}

    def top(item: T) -> T:
        while above[item] != item:
            above[item] = above[above[item]]
            item = above[item]
        return item

    for a, b in pairs:
        above[top(a)] = top(b)
    groups: dict[T, list[T]] = {}
    for item in items:
        groups.setdefault(top(item), []).append(item)
    return list(groups.values())


def representatives(items: Sequence[T], pairs: Iterable[tuple[T, T]]) -> dict[T, T]:
    """Map each item to the first of its set."""
    return {item: group[0] for group in components(items, pairs) for item in group}
