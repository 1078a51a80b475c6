"""Turning whatever names a network into a `Network`."""

import os
from collections.abc import Mapping
from typing import Any

from allsum.errors import InputError
from allsum.network.documents import place, read_json, show
from allsum.network.json_format import network_from_dict
from allsum.network.model import Network
from allsum.network.shapes import EXAMPLES, build_shape, is_shape
from allsum.network.units import parse_bandwidth

NetworkSource = Network | str | os.PathLike[str] | Mapping[str, Any]


def load_network(source: NetworkSource, bandwidth: str | float | None = None) -> Network:
    """Return the network in a shape, a JSON file, or a mapping in that format.

    `bandwidth` (text with a unit, or bytes per second) serves wherever the source gives no speed
    or no unit. Raises `InputError` with the cause and its place.
    """
    default = None
    if bandwidth is not None:
        default = parse_bandwidth(bandwidth if isinstance(bandwidth, str) else f"{bandwidth} B/s")
    if isinstance(source, Network):
        return source
    if isinstance(source, Mapping):
        return network_from_dict(source, default)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"a network is a file, a shape or a mapping, not {show(source)}")
    with place(source):
        if isinstance(source, str):
            found = os.path.exists(source)
            if is_shape(source) and (":" in source or not found):
                return build_shape(source, default)
            if not found:
                raise InputError(f"no such file, and not a shape ({EXAMPLES})")
        return network_from_dict(read_json(source), default)
