"""`allsum run`, and the options for placing ranks that `allsum bench` shares."""

import argparse
import re
from typing import TYPE_CHECKING

from allsum.cli import network_options
from allsum.errors import InputError
from allsum.network.shapes.syntax import shape_name

if TYPE_CHECKING:
    from allsum.lab.job import Cluster

_CHANCES = {"loss": "loses", "duplicate": "duplicates", "reorder": "holds back"}
_PASSED_ON = ("bandwidth", "mtu", "congestion", "ip", "forward")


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
    group.add_argument("--mtu", type=int, help="of every link (default: 9000)")
    group.add_argument("--congestion", metavar="NAME", help="TCP's algorithm, such as cubic or bbr")
    group.add_argument(
        "--hide-network", action="store_true", default=None, help="do not set ALLSUM_NETWORK"
    )
    for name, verb in _CHANCES.items():
        group.add_argument(
            f"--{name}",
            metavar="PERCENT",
            help=f"the share of frames that a link {verb}, as in 1%%",
        )
    group.add_argument(
        "--seed", type=int, help="picks the frames that are lost, duplicated or held"
    )
    group.add_argument(
        "--spare-tcp", action="store_true", default=None, help="leave TCP unimpaired"
    )
    group.add_argument("--ip", choices=["4", "6", "dual"], help="the version of IP (default: 4)")
    group.add_argument(
        "--forward",
        choices=["routed", "all", "none"],
        help="the addresses for which machines forward packets (default: routed)",
    )
    network_options.add_options(parser)


def read_cluster(args: argparse.Namespace) -> "Cluster | None":
    """Return where the ranks are to run, or None if the options do not say."""
    from allsum.lab.job import Cluster, Emulation, Impairment

    given = {name: value for name, value in vars(args).items() if value is not None}
    is_network = args.emulate is not None and shape_name(args.emulate) != "broadcast-ring"
    if not is_network and (flags := network_options.given(args)):
        raise InputError(f"{flags[0]} needs --emulate with a file or a shape of cables")
    if args.emulate is None:
        for option in (*_PASSED_ON, *_CHANCES, "seed", "spare_tcp", "hide_network"):
            if option in given:
                raise InputError(f"--{option.replace('_', '-')} needs --emulate")
        return None if args.ranks is None else Cluster(args.ranks)
    chances = {name: _chance(name, given[name]) for name in _CHANCES if name in given}
    emulation = Emulation.named(
        network_options.load(args, args.emulate) if is_network else args.emulate,
        hidden=bool(args.hide_network),
        impairment=Impairment(seed=args.seed, spare_tcp=bool(args.spare_tcp), **chances),
        **{name: given[name] for name in _PASSED_ON if name in given},
    )
    return Cluster(len(emulation.network.ranks) if args.ranks is None else args.ranks, emulation)


def _chance(option: str, text: str) -> float:
    """A bare 0.5 could be a half or half a percent, so only zero needs no sign."""
    match = re.fullmatch(r"(\d*[.,]?\d+)\s*%|0", text.strip())
    if not match:
        raise InputError(f"--{option} takes a percentage with its sign, such as 0.5%, not {text!r}")
    return float((match[1] or "0").replace(",", ".")) / 100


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
