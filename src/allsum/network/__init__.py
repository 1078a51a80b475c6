"""Networks: the value, its units, the named shapes and the file format."""

from typing import TYPE_CHECKING

from allsum.lazy import on_first_use
from allsum.network.model import Link, Machine, Network
from allsum.network.units import (
    format_bandwidth,
    format_duration,
    format_size,
    parse_bandwidth,
    parse_duration,
    parse_size,
)

__all__ = [
    "Link",
    "Machine",
    "Network",
    "NetworkSource",
    "format_bandwidth",
    "format_duration",
    "format_size",
    "load_network",
    "parse_bandwidth",
    "parse_duration",
    "parse_size",
]

if TYPE_CHECKING:
    from allsum.network.load import NetworkSource, load_network
else:
    __getattr__, __dir__ = on_first_use(__name__, NetworkSource="load", load_network="load")
