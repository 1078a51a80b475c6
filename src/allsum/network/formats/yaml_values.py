"""YAML as plain lists, tables and text that know their lines.

Values are built from the safe parser's events, so no tag constructs anything. Only plain decimal
integers are converted: the names `no`, `007` and `1.10` stay as they were written.
"""

import re
from collections.abc import Iterator
from typing import Any

from allsum.errors import InputError
from allsum.network.documents import show

_MAX_VALUES = 4_000_000
_MAX_DEPTH = 32
_PLAIN_TAGS = {f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "seq", "map")}


class Items(list[Any]):
    """A sequence, with the line of each item."""

    def __init__(self) -> None:
        self.lines: list[int] = []


class Table(dict[Any, Any]):
    """A mapping, with its first line and the line of each key in lower case."""

    def __init__(self, line: int) -> None:
        self.line = line
        self.lines: dict[str, int] = {}

    def find(self, key: str) -> Any:
        """Return the value of a key in any case, or None."""
        return next((value for name, value in self.items() if _fold(name) == key), None)


def parse_yaml(text: str) -> Table:
    """Return the one mapping in `text`."""
    import yaml

    try:
        events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        documents = [value for value in _Builder(events).documents() if value is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces" if re.search(r"^ *\t", text, re.MULTILINE) else ""
        raise InputError(f"not valid YAML at line {line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    if len(documents) != 1 or not isinstance(documents[0], Table):
        raise InputError("the YAML must be one document of keys and values")
    return documents[0]


class _Builder:
    """Counts values as if aliases were written out, which bounds all later work on them."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._deepest = 0

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if _kind(event) == "DocumentStart":
                yield self._value(next(self._events), 0)

    def _value(self, event: Any, depth: int) -> Any:
        kind, line, before = _kind(event), event.start_mark.line + 1, self._values
        if kind == "Alias":
            if event.anchor not in self._anchors:
                raise InputError(f"line {line}: no finished anchor is named {show(event.anchor)}")
            value, size, height = self._anchors[event.anchor]
            self._spend(size, depth + height, line)
            return value
        if event.tag not in (None, "!", *_PLAIN_TAGS):
            raise InputError(f"line {line}: YAML tags such as {event.tag!r:.60} are not read")
        outer, self._deepest = self._deepest, depth
        self._spend(1 + len(getattr(event, "value", "")) // 64, depth, line)
        if kind == "Scalar":
            value = _scalar(event.value) if event.implicit[0] or event.tag else event.value
        else:
            value = self._items(depth) if kind == "SequenceStart" else self._table(line, depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before, self._deepest - depth
        self._deepest = max(outer, self._deepest)
        return value

    def _spend(self, values: int, depth: int, line: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if self._values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise InputError(
                f"line {line}: the YAML is over the limit of {_MAX_VALUES:,} values or "
                f"{_MAX_DEPTH} levels, with its aliases written out"
            )

    def _items(self, depth: int) -> Items:
        items = Items()
        while _kind(event := next(self._events)) != "SequenceEnd":
            items.lines.append(event.start_mark.line + 1)
            items.append(self._value(event, depth + 1))
        return items

    def _table(self, first_line: int, depth: int) -> Table:
        table, merged = Table(first_line), []
        while _kind(event := next(self._events)) != "MappingEnd":
            line = event.start_mark.line + 1
            key, value = self._value(event, depth + 1), self._value(next(self._events), depth + 1)
            if not isinstance(key, str | int):
                raise InputError(f"line {line}: a key must be a name, not {show(key)}")
            if key in table:
                raise InputError(f"line {line}: the key {show(key)} appears twice")
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            else:
                table[key], table.lines[_fold(key)] = value, line
        for other in merged:
            if not isinstance(other, Table):
                raise InputError(f"line {first_line}: '<<' cannot merge {show(other)}")
            table.update({key: other[key] for key in other if key not in table})
            table.lines = other.lines | table.lines
        return table


def _kind(event: object) -> str:
    return type(event).__name__.removesuffix("Event")


def _fold(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _scalar(text: str) -> str | int | None:
    if text in ("", "~", "null"):
        return None
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,17}", text) else text
