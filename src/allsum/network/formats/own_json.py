"""allsum's own format as a JSON file."""

import json
import re

from allsum.network.builder import NetworkBuilder
from allsum.network.documents import parse_json
from allsum.network.formats.text import line_at, skip_title
from allsum.network.json_format import read_document

_START = r"^[ \t]*+\{(?=\s*+[\"'\u201c])"


def recognises(text: str) -> bool:
    """Accept anything that starts like JSON, so that a mistake is reported as a JSON error."""
    if re.match(r"\s*+(\{(?!\s*+\w+\s*+:)|\[\s*+[\[{\"\]])", text):
        return True
    return bool(re.search(_START, text, re.M) and re.search(r'"ranks"\s*+:', text, re.I))


def read(text: str, builder: NetworkBuilder) -> None:
    """Read the document, below any title."""
    if not text.lstrip().startswith(("{", "[")):
        text = skip_title(text, _START)
    read_document(parse_json(text), builder, lambda index, key: locate(text, index, key))


def locate(text: str, index: int, key: str) -> int:
    """Return the line of a key of the nth link, or 0. The json module reports no positions."""
    openings = list(re.finditer(r'"links"\s*:\s*\[', text, re.IGNORECASE))
    if len(openings) != 1:
        return 0
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    start = end = openings[0].end()
    try:
        for _ in range(index + 1):
            start = next(gap.finditer(text, end)).end()
            end = decoder.raw_decode(text, start)[1]
    except ValueError:  # That was another list of the same name.
        return 0
    found = re.compile(f'"{key}"', re.IGNORECASE).search(text, start, end)
    return line_at(text, found.start() if found else start)
