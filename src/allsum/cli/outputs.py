"""The files that a command is asked to write."""

import os
from collections.abc import Mapping

from allsum.errors import InputError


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
