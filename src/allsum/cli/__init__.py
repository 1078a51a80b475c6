"""The `allsum` command. A module here that has a `register` adds its subcommands with it.

A module is named after its command. `allsum --help` loads them all, so each leaves SciPy, rich and
the lab to its handler.
"""

import argparse
import io
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from allsum.cli.outputs import discard, surviving_closed_pipes
from allsum.errors import Error, InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Return 0 on success, 1 for a failed check or job, 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(argv[0] if argv else "").parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit its encoding.
    try:
        with surviving_closed_pipes(args):
            status: int = args.handler(args)
            sys.stdout.flush()
    except Error as error:
        print(f"allsum: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        discard(sys.stdout)
        return 1
    return status


def _parser(command: str) -> argparse.ArgumentParser:
    """Load this command alone, so that `run` waits for no planner. If there is none, load all."""
    parser = argparse.ArgumentParser(
        prog="allsum", description="Collectives at the rate the network allows."
    )
    parser.add_argument("--version", action="version", version=metadata.version("allsum"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    for name in sorted(names, key=lambda name: name != command):
        if register := getattr(import_module(f"{__name__}.{name}"), "register", None):
            register(commands)
        if command in commands.choices:
            break
    return parser
