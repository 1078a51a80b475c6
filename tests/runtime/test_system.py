"""What the runtime does on macOS, done on Linux as far as Linux can."""

import os
import socket

import pytest
from lab.support import why_no_namespaces
from runtime.checks import EVERY, check
from runtime.ranks import Processes, run_emulated

import allsum
from allsum.runtime import system
from allsum.runtime.transport import sockets


def leave_linux(folder):
    os.makedirs(folder, exist_ok=True)
    system.LINUX, system._SOCKET_FOLDER = False, folder


def meets_in(folder):
    leave_linux(folder)
    with allsum.init(timeout=60) as comm:
        check(comm, EVERY, (1000,))
        return len(comm.network.machines)


def test_ranks_meet_at_socket_files_and_leave_none(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with Processes() as job:
        for rank in range(3):
            mpirun = {"RANK": str(rank), "SIZE": "3", "LOCAL_SIZE": "3"}
            variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in mpirun.items()}
            job.start(meets_in, str(folder), variables=variables)
        assert job.results() == [1] * 3
    assert not list(folder.iterdir())


def test_a_socket_file_is_taken_over_from_the_dead_only(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(system, "LINUX", False)
    monkeypatch.setattr(system, "_SOCKET_FOLDER", str(tmp_path_factory.mktemp("s")))
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(system.local_address("job"))
    with sockets.listen_locally("job"):
        with pytest.raises(OSError, match="in use"):
            sockets.listen_locally("job")
        assert os.path.exists(system.local_address("job"))


def discovers(rank, folder):
    leave_linux(f"{folder}/{rank}")
    os.environ["ALLSUM_INTERFACES"] = "link*"  # On Linux a source address does not pick the device.
    with allsum.init(timeout=60) as comm:
        assert [link.interfaces for link in comm.network.links] == [("link0", "link0")]
        check(comm, EVERY, (1000,))


def test_a_cable_is_found_without_netlink(tmp_path_factory):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    folder, options = str(tmp_path_factory.mktemp("s")), ["--hide-network"]
    run_emulated(discovers, "line:2@50Mbit/s", folder, options=options, joined=False)
