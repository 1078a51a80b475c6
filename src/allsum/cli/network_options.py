"""The arguments with which a command is given a network."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from allsum.network import Network


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add NETWORK and the options that complete it."""
    add = parser.add_argument
    add("network", metavar="NETWORK", help="a JSON file, or a shape such as ring:8@100Mbit/s")
    add("--bandwidth", help="for links with no speed or no unit, such as 25Gbit/s")


def load(args: argparse.Namespace) -> "Network":
    """Return the network that the arguments name."""
    from allsum import network
    from allsum.network.documents import place

    with place("--bandwidth"):
        bandwidth = None if args.bandwidth is None else network.parse_bandwidth(args.bandwidth)
    return network.load_network(args.network, bandwidth)
