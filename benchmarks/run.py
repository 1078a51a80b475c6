"""Measures allsum against its speed targets, and writes the tables and plots into the docs.

    python benchmarks/run.py [SECTION...] [--docs FOLDER]

Run it on an idle machine that has torch, mpi4py and Open MPI. The exit status is 1 if a result was
wrong or a job failed; a missed target only shows in its table.
"""

import argparse
import sys
import time
from pathlib import Path

from targets import SECTIONS
from targets.pages import publish

from allsum import Error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument(
        "--docs",
        type=Path,
        default=Path(__file__).parents[1] / "docs",
        metavar="FOLDER",
        help="where to write (default: the project's docs)",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    try:
        args.docs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--docs: {error}")
    failed = False
    for name in args.sections or SECTIONS:
        print(f"## {name}: {SECTIONS[name].__doc__}\n", flush=True)
        began, parts = time.monotonic(), []
        try:
            for part in SECTIONS[name]():
                parts.append(part)
                if isinstance(part, str):
                    print(part, flush=True)
            page = publish(args.docs, name, parts)
            print(f"\nWritten to {page}, after {time.monotonic() - began:.0f} s.\n")
        except Error as error:
            print(f"allsum: {name} failed, and was not written: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
