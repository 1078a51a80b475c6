"""Networks: the value, its units, the named shapes and the file format."""

from allsum.network.load import NetworkSource, load_network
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
