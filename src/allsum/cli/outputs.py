"""The files that a command is asked to write."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from allsum.errors import InputError

_FILE_OPTIONS = ("output", "html", "plot")  # Every command's options that name a file to write.


@contextmanager
def surviving_closed_pipes(args: argparse.Namespace) -> Iterator[None]:
    """Let a command that has a file to write go on when its reader, such as `head`, has gone."""
    if not any(getattr(args, option, None) for option in _FILE_OPTIONS):
        yield
        return
    with redirect_stdout(_OptionalOutput(sys.stdout)), redirect_stderr(_OptionalOutput(sys.stderr)):
        yield


def discard(stream: TextIO) -> None:
    """Send all that is still to be written to `stream` nowhere, the flush at exit included."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _OptionalOutput:
    """A stream that discards its text once the pipe is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            discard(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def check_outputs(outputs: Mapping[str, str | None], inputs: Mapping[str, str | None]) -> None:
    """Before any work, refuse an option's file if it has no folder, or would overwrite another.

    `inputs` holds the files that are read, by what they are.
    """
    sources = {what: "/dev/stdin" if path == "-" else path for what, path in inputs.items()}
    taken = {
        path: f"the {what}'s own file"
        for what, path in sources.items()
        if path and os.path.isfile(path)
    }
    for option, path in outputs.items():
        if path is None:
            continue
        if path == "-":
            raise InputError(f"{option}: give the name of a file; stdout is for the results")
        if not path or os.path.isdir(path):
            raise InputError(f"{option}: {path!r} is a folder; give the name of a file")
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            raise InputError(f"{option}: there is no folder {folder!r}")
        for other, use in taken.items():
            if _same_file(path, other):
                raise InputError(f"{option}: {path!r} is {use}; choose another name")
        taken[path] = f"also the file for {option}"


def _same_file(first: str, second: str) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
