"""Parses XML into a tree with line numbers. Entities are refused, and nothing is fetched."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from allsum.errors import InputError
from allsum.network.formats.text import line_at

_MAX_ELEMENTS = 2_000_000
_MAX_DEPTH = 64
_START = re.compile(r"<(?:\?xml|!--|!doctype|(?:\w+:)?(?:system|graphml)\b)", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class Element:
    """Tags and the names of attributes are in lower case, without a namespace."""

    tag: str
    attributes: dict[str, str]
    line: int
    children: list["Element"] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    comment: str = ""  # A comment on the line where it starts.

    def get(self, name: str, default: str = "") -> str:
        """Return an attribute, stripped."""
        return self.attributes.get(name, default).strip()

    def each(self, *tags: str) -> list["Element"]:
        """Return the children with one of these tags."""
        return [child for child in self.children if child.tag in tags]

    def walk(self) -> Iterator["Element"]:
        """Yield this element and all within it."""
        yield self
        for child in self.children:
            yield from child.walk()


def has_tag(text: str, tag: str) -> bool:
    """Say whether an element of this name opens anywhere."""
    return bool(re.search(rf"<(?:\w++:)?{tag}[\s>]", text, re.IGNORECASE))


def parse_xml(text: str) -> Element:
    """Return the root, ignoring any prompt or title around the document."""
    start = match.start() if (match := _START.search(text)) else 0
    builder = _TreeBuilder(line_at(text, start) - 1)
    try:
        builder.parser.Parse(text[start:], True)
    except expat.ExpatError as error:
        rest = "\n".join(text[start:].split("\n")[error.lineno - 1 :])[error.offset :]
        if not builder.finished or "<" in rest:
            cause = expat.ErrorString(error.code)
            if not builder.finished and ">" not in rest:
                cause = "the file ends too early; was it cut off?"
            line = error.lineno + builder.skipped
            raise InputError(f"not valid XML at line {line}: {cause}") from None
    return builder.open[0].children[0]


class _TreeBuilder:
    def __init__(self, skipped: int) -> None:
        self.skipped = skipped
        self.open = [Element("", {}, 0)]
        self.finished = False
        self._latest = self.open[0]
        self._count = 0
        self.parser = parser = expat.ParserCreate("utf-8")
        parser.buffer_text = True
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = lambda text: self.open[-1].texts.append(text)
        parser.CommentHandler = self._comment
        parser.StartDoctypeDeclHandler = self._doctype

    @property
    def _line(self) -> int:
        return self.parser.CurrentLineNumber + self.skipped

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._count += 1
        if self._count > _MAX_ELEMENTS or len(self.open) > _MAX_DEPTH:
            raise InputError(
                f"line {self._line}: the XML is over the limit of {_MAX_ELEMENTS:,} elements "
                f"or {_MAX_DEPTH} levels"
            )
        lowered = {name.lower(): value for name, value in attributes.items()}
        self._latest = Element(tag.rpartition(":")[2].lower(), lowered, self._line)
        self.open[-1].children.append(self._latest)
        self.open.append(self._latest)

    def _end(self, tag: str) -> None:
        self.open.pop()
        self.finished = len(self.open) == 1

    def _comment(self, text: str) -> None:
        if self._latest.line == self._line:
            self._latest.comment = text

    def _doctype(self, name: str, system: str | None, public: str | None, inner: bool) -> None:
        if inner:
            raise InputError(
                f"line {self._line}: XML entities and other declarations in a DOCTYPE are not read"
            )
