"""Union-find, and the connected components of a graph."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    """Each item starts in a set of its own."""

    def __init__(self, items: Iterable[T]) -> None:
        self._parent = {item: item for item in items}

    def find(self, item: T) -> T:
        """Return the item that stands for this one's set."""
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def join(self, a: T, b: T) -> bool:
        """Merge the sets of two items. Return whether they were apart."""
        a, b = self.find(a), self.find(b)
        self._parent[a] = b
        return a != b


def components(items: Sequence[T], pairs: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Return the sets that `pairs` join, keeping the order of `items`."""
    sets = DisjointSets(items)
    for a, b in pairs:
        sets.join(a, b)
    groups: dict[T, list[T]] = {}
    for item in items:
        groups.setdefault(sets.find(item), []).append(item)
    return list(groups.values())


def representatives(items: Sequence[T], pairs: Iterable[tuple[T, T]]) -> dict[T, T]:
    """Map each item to the first of its set."""
    return {item: group[0] for group in components(items, pairs) for item in group}
