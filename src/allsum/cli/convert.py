"""`allsum convert`: any network as allsum's own JSON."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from allsum.cli import network_options
from allsum.cli.outputs import check_outputs

if TYPE_CHECKING:
    from allsum.network import Network


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand."""
    parser = commands.add_parser(
        "convert",
        help="write a topology file or a shape as allsum's JSON",
        description="Read NCCL or RCCL XML, nvidia-smi topo -m, Slurm's topology.conf, ASTRA-sim "
        "YAML, SimAI text, GraphML, GML, ibnetdiscover, a CSV of bandwidths or allsum's own "
        "format, and write JSON, with what was assumed as its notes.",
    )
    network_options.add_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write this file, not stdout")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    """Read and write."""
    from allsum.network.documents import write_text

    output = None if args.output == "-" else args.output
    check_outputs({"-o": output}, {"network": args.network})
    network = network_options.load(args)
    if output is None:
        print(_to_text(network, escape=True))
    else:
        write_text(output, _to_text(network, escape=False) + "\n")
        counts = (len(network.ranks), len(network.switches), len(network.links))
        print("wrote {}: ranks {}, switches {}, links {}".format(output, *counts), file=sys.stderr)
    return 0


def _to_text(network: "Network", escape: bool) -> str:
    """Give each link and each note a line, for editing by hand."""
    notes = {"notes": list(network.assumptions)} if network.assumptions else {}
    parts = []
    for key, value in (notes | network.to_dict()).items():
        if key in ("notes", "links") and value:
            lines = ",\n".join(f"    {json.dumps(item, ensure_ascii=escape)}" for item in value)
            parts.append(f'  "{key}": [\n{lines}\n  ]')
        else:
            parts.append(f'  "{key}": {json.dumps(value, ensure_ascii=escape)}')
    return "{\n" + ",\n".join(parts) + "\n}"
