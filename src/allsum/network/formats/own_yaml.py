"""allsum's own format as YAML."""

import re

from allsum.network.builder import NetworkBuilder
from allsum.network.formats.text import skip_title
from allsum.network.formats.yaml_values import YamlMapping, parse_yaml
from allsum.network.json_format import read_document


def recognises(text: str) -> bool:
    """Look for one of the format's keys."""
    key = r"(?:^|[{,])[ \t]*+[\"']?(?:ranks|links)[\"']?[ \t]*+:[ \t]*+(?:$|[\[&*!#])"
    return bool(re.search(key, text, re.MULTILINE | re.IGNORECASE))


def read(text: str, builder: NetworkBuilder) -> None:
    """Read the document, below any title."""
    document = parse_yaml(skip_title(text, r"^[ \t]*+(?:[-%{]|[\w$\"']++[ \t]*+:)"))

    def locate(index: int, key: str) -> int:
        entry = document.find("links")[index]
        return entry.lines.get(key, entry.line) if isinstance(entry, YamlMapping) else 0

    read_document(document, builder, locate)
