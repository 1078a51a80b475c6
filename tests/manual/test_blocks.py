"""Runs the manual's blocks of shell and Python, a page at a time, in a folder of their own."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from lab.support import why_no_namespaces
from manual.pages import PAGES, ROOT, blocks, subcommands
from network.samples import SAMPLES
from runtime import ranks

# What each page's Python leaves to its reader.
GIVEN = {
    "docs/python.md": "x, z = np.ones(4), np.ones(4)",
    "docs/coded.md": """
value = lambda file: np.full(100, file)
values = lambda file: np.arange(400).reshape(4, 100) * file
map_file, reduce_values = values, sum
""",
    "docs/faults.md": "gradient = np.ones(4)",
    "docs/kaczmarz.md": "my_rows, my_b = np.eye(4), np.ones(4)",
    "docs/shuffle-exchange.md": "x, gradient = np.ones(4), np.sin",
}
GIVEN_TO_TORCH = """
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
Net = lambda: torch.nn.Linear(4, 1)
model = Net()
loader = [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(3)]
loss_of = torch.nn.functional.mse_loss
"""
# Nothing else is started: it might install something, or reach for another machine.
PROGRAMS = {"allsum", "python", "nvidia-smi"}


def pages_with(*languages):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, *languages)])


@pytest.fixture
def folder(tmp_path):
    """The files that the examples name."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in "sum.py", "train.py":
        (tmp_path / name).write_text(blocks("README.md", "python")[0].text)
    (tmp_path / "nccl-topo.xml").write_text(SAMPLES["nccl"])
    (tmp_path / "topology.conf").write_text(
        "SwitchName=s0 Nodes=n[01-10]\nSwitchName=s1 Nodes=n[11-20]\n"
        "SwitchName=top Switches=s[0-1]\n"
    )
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat <<END\n{SAMPLES['nvidia-smi']}END\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    a = np.random.default_rng(0).standard_normal((40, 5))
    scipy.io.mmwrite(tmp_path / "A.mtx", a)
    scipy.io.mmwrite(tmp_path / "b.mtx", a @ np.ones((5, 1)))
    return tmp_path


def pipeline(line):
    """Return the words of each command in a line, less variables and redirections."""
    words = shlex.split(re.sub(r" > \S+", "", line), comments=True)
    commands = [[]]
    for word in words:
        if word in ("|", "&&"):
            commands.append([])
        elif commands[-1] or not re.match(r"[A-Z_]+=", word):
            commands[-1].append(word)
    return commands


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_well_formed(page):
    for block in blocks(page):
        assert block.language in ("sh", "console", "python", "json", "yaml", "text", ""), block
        assert block.language == "console" or not block.text.startswith("$ "), block
        assert re.fullmatch(r"|figures vary|on rank 0 of \S+|not run( `[^`]+`)*: .+", block.note)
        if block.language == "python":
            compile(block.text, block.place, "exec")
        for words in (words for line, _ in block.commands() for words in pipeline(line)):
            for at, word in enumerate(words[:-1]):
                if word == "allsum" and not words[at + 1].startswith("-"):
                    subcommands()[words[at + 1]].parse_args(words[at + 2 :])


def run(command, folder):
    if "--emulate" in str(command) and (reason := why_no_namespaces()):
        pytest.skip(reason)
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "timeout": ranks.DEADLINE_S}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_on_rank_0(block, program, folder):
    script = f'[ "$RANK" != 0 ] || exec {program} "$0"'
    run(["allsum", "run", "--emulate", block.network, "--", "sh", "-c", script, block.text], folder)


def assert_shown(output, shown, block):
    """A line of three dots stands for any lines. Where figures vary, so may the order of lines."""
    if block.note == "figures vary":
        output, shown = (
            sorted(
                re.sub(r"[\d.]+ ?(m?s\b|[kMG]bit/s)?|\s|\S+ <-> \S+", "", line) for line in lines
            )
            for lines in (output.splitlines(), shown.splitlines())
        )
        assert output == shown, block.place
    else:
        pattern = re.escape(shown).replace(re.escape("...\n"), r"(.*\n)*")
        assert re.fullmatch(pattern, output), f"{block.place} shows\n{shown}and not\n{output}"


@pages_with("sh", "console")
def test_shell(page, folder):
    for block in blocks(page, "sh", "console"):
        if block.network:
            run_on_rank_0(block, "sh -ec", folder)
            continue
        for line, shown in block.commands():
            if block.runs(line):
                assert {words[0] for words in pipeline(line)} <= PROGRAMS, f"mark {block.place}"
                output = run(["bash", "-o", "pipefail", "-c", line], folder)
                if shown is not None:
                    assert_shown(output, shown, block)


def execute(given, chosen, folder):
    os.chdir(folder)
    names = {"__name__": "__main__"}
    exec(f"import os, allsum, numpy as np\n{given}", names)
    for block in chosen:
        assert not re.search(r"address ?=|\bray\b|tcp://", block.text), f"mark {block.place}"
        if re.search(r"\bcomm\.", block.text) and "allsum.init(" not in block.text:
            names["comm"] = names["allsum"].init(timeout=60)
        if "init_process_group" in block.text and names["dist"].is_initialized():
            names["dist"].destroy_process_group()
        exec(compile(block.text, block.place, "exec"), names)


def python_of(page, *, torch):
    chosen = [block for block in blocks(page, "python") if block.runs()]
    return [block for block in chosen if bool(re.search(r"\b(torch|dist)\.", block.text)) == torch]


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page, torch=False)])
def test_python(page, folder):
    """Blocks that have a communicator run as a job of four ranks, and the others in one process."""
    jobs = {1: [], 4: []}
    for block in python_of(page, torch=False):
        if "allsum.lab" in block.text and (reason := why_no_namespaces()):
            pytest.skip(reason)
        if block.network:
            run_on_rank_0(block, "python -c", folder)
        else:
            jobs[4 if re.search(r"\bcomm\b", block.text) else 1].append(block)
    host, port = ranks.free_address()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with ranks.Processes() as processes:
        for size, chosen in jobs.items():
            job = {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
            for rank in range(size if chosen else 0):
                variables = job | {"RANK": str(rank), "PATH": path}
                processes.start(execute, GIVEN.get(page, ""), chosen, folder, variables=variables)
        assert not any(processes.results())


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page, torch=True)])
def test_torch(page, folder, torch_ranks):
    torch_ranks(execute, 2, GIVEN_TO_TORCH, python_of(page, torch=True), folder, backend=None)
