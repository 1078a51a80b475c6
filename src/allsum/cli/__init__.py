"""The `allsum` command. A module here that has a `register` adds its subcommands with it.

Every command loads all these modules, so each imports in its handler what only it needs.
"""

import argparse
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from allsum.errors import Error, InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Return 0 on success, 1 for a failed check or job, 2 for bad input."""
    parser = argparse.ArgumentParser(
        prog="allsum", description="Collectives at the rate the network allows."
    )
    parser.add_argument("--version", action="version", version=metadata.version("allsum"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        if register := getattr(import_module(module.name), "register", None):
            register(commands)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit its encoding.
    try:
        status: int = args.handler(args)
        sys.stdout.flush()
    except Error as error:
        print(f"allsum: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone. Without this, the flush at exit would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
