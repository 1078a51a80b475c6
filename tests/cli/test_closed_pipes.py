"""A command writes its files even if nobody reads what it prints, as with `| head -1`."""

import os
import subprocess
import sys

import pytest


def run_unread(arguments, folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-m", "allsum", *arguments.split()]
        return subprocess.run(command, stdout=closed, stderr=closed, cwd=folder, timeout=120)


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ("plan ring:3 --html p.html -o p.json", {"p.html", "p.json"}),
        ("convert ring:3 --machines 2 --nic 1Gbit/s -o n.json", {"n.json"}),
        ("bench -n 2 --sizes 1KiB --html b.html", {"b.html"}),
    ],
)
def test_files_are_written(arguments, files, tmp_path):
    assert run_unread(arguments, tmp_path).returncode == 0
    assert {path.name for path in tmp_path.iterdir() if path.stat().st_size} == files


def test_a_command_with_no_file_stops(tmp_path):
    assert run_unread("compare ring:3", tmp_path).returncode == 1
