"""Runs a function of the benchmarks as the ranks of a job."""

import importlib
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from allsum.lab.job import Cluster, Job
from allsum.lab.launcher import Launch

_FOLDER = Path(__file__).resolve().parents[1]


def on_ranks(cluster: Cluster, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return what rank 0's `function` returns. That and the arguments travel as JSON."""
    module = Path(inspect.getfile(function)).resolve().relative_to(_FOLDER).with_suffix("")
    with tempfile.TemporaryDirectory(prefix="allsum-") as scratch:
        answer = Path(scratch, "answer")
        order = [".".join(module.parts), function.__name__, arguments, str(answer)]
        command = [sys.executable, "-P", __file__, json.dumps(order)]
        with Launch(Job(cluster.ranks(command), cluster.emulation), stdout=2) as launch:
            launch.wait()
        return json.loads(answer.read_text())


def _be_rank(module: str, function: str, arguments: list[Any], answer: str) -> None:
    sys.path.insert(0, str(_FOLDER))
    result = getattr(importlib.import_module(module), function)(*arguments)
    if os.environ["RANK"] == "0":
        Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _be_rank(*json.loads(sys.argv[1]))
