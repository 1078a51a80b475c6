"""`--time-limit`, the progress bar and Ctrl-C, for commands that plan."""

import argparse
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from allsum.network import format_bandwidth, parse_duration
from allsum.network.documents import place
from allsum.planning.progress import Callback, Progress

QUIET_SECONDS = 0.5  # A search shorter than this draws no bar.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--time-limit`."""
    parser.add_argument(
        "--time-limit",
        metavar="TIME",
        help="end the search after this long, such as 10 or 500ms, with a valid plan and its "
        "proven gap; Ctrl-C does the same",
    )


@contextmanager
def monitoring(
    args: argparse.Namespace, searches: int = 1
) -> Iterator[tuple[float | None, Callback]]:
    """Yield `time_limit` and `progress` for `plan`, if the command makes so many `searches`.

    Inside the block a first Ctrl-C ends the search, and a second one the command.
    """
    time_limit = None if args.time_limit is None else _seconds(args.time_limit) / searches
    start, interrupted = time.monotonic(), threading.Event()
    draw: Callable[[Progress], None] | None = None

    def interrupt(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    def callback(state: Progress) -> bool:
        nonlocal draw
        if time.monotonic() - start > QUIET_SECONDS and sys.stderr.isatty():
            draw = draw or stack.enter_context(_bar())
            draw(state)
        return interrupted.is_set()

    with ExitStack() as stack:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        yield time_limit, callback
    if interrupted.is_set():
        print("allsum: interrupted; this is the best plan found so far", file=sys.stderr)


def _seconds(text: str) -> float:
    with place("--time-limit"):
        return parse_duration(text + " s" if text.strip()[-1:].isdigit() else text)


@contextmanager
def _bar() -> Iterator[Callable[[Progress], None]]:
    from rich import progress
    from rich.console import Console

    columns = ("planning", progress.BarColumn(), progress.TimeElapsedColumn(), "{task.description}")
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1.0)

        def draw(state: Progress) -> None:
            text = f"{format_bandwidth(state.rate)}, within {100 * state.gap:.2g}% of the bound"
            bar.update(task, completed=min(state.done, 0.999), description=text)

        yield draw
