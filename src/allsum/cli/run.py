"""`allsum run`, and the options for placing ranks that `allsum bench` shares."""

import argparse
import sys
from typing import TYPE_CHECKING

from allsum.errors import InputError

if TYPE_CHECKING:
    from allsum.lab.job import Cluster

# A veth adds about this much by itself, so a shorter latency is as good as emulated.
_NEGLIGIBLE_LATENCY_SECONDS = 50e-6


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the `run` subcommand."""
    parser = commands.add_parser(
        "run",
        help="start ranks on this machine, or on an emulated network",
        usage="allsum run (-n N | --emulate NETWORK) [options] -- COMMAND...",
        description="Start COMMAND once for each rank, and end them all when one fails.",
    )
    add_cluster_options(parser)
    parser.add_argument(
        "--keep-going", action="store_true", help="let the other ranks go on when one fails"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(handler=_run)


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `read_cluster` reads."""
    parser.add_argument("-n", type=int, dest="ranks", metavar="N", help="the number of ranks")
    group = parser.add_argument_group("emulation")
    group.add_argument("--emulate", metavar="NETWORK", help="a shape, such as ring:8, or a file")
    group.add_argument("--bandwidth", help="for links that the file gives no speed")
    group.add_argument("--mtu", type=int, help="of every link (default: 9000)")
    group.add_argument("--congestion", metavar="NAME", help="TCP's algorithm, such as cubic or bbr")
    group.add_argument(
        "--hide-network", action="store_true", default=None, help="do not set ALLSUM_NETWORK"
    )


def read_cluster(args: argparse.Namespace) -> "Cluster | None":
    """Return where the ranks are to run, or None if the options do not say."""
    from allsum.lab.job import Cluster, Emulation
    from allsum.network import load_network

    if args.emulate is None:
        for option in ("bandwidth", "mtu", "congestion", "hide_network"):
            if getattr(args, option) is not None:
                raise InputError(f"--{option.replace('_', '-')} needs --emulate")
        return None if args.ranks is None else Cluster(args.ranks)
    network = load_network(args.emulate, bandwidth=args.bandwidth)
    mtu = {} if args.mtu is None else {"mtu": args.mtu}
    emulation = Emulation(
        network, congestion=args.congestion, hidden=bool(args.hide_network), **mtu
    )
    if any(link.latency > _NEGLIGIBLE_LATENCY_SECONDS for link in network.links):
        print("allsum: the links' latencies are not emulated", file=sys.stderr)
    return Cluster(len(network.ranks) if args.ranks is None else args.ranks, emulation)


def _run(args: argparse.Namespace) -> int:
    from allsum.lab import launcher
    from allsum.lab.job import Job

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError("no command to run; try `allsum run -n 2 -- python train.py`")
    cluster = read_cluster(args)
    if cluster is None:
        raise InputError("say where to run, with -n N or --emulate NETWORK")
    return launcher.run(Job(cluster.ranks(command), cluster.emulation, args.keep_going))
