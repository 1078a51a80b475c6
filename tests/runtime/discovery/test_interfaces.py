"""A job starts on machines that are set up in ordinary but awkward ways."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from runtime.checks import EVERY, check
from runtime.discovery.test_measure import devices, hidden, namespaces, near, shell  # noqa: F401

import allsum
from allsum import _core


def starts(network=None, **options):
    with allsum.init(network, timeout=60, **options) as comm:
        check(comm, EVERY, (10_000,))
        return comm.network


def comes_up(rank, version):
    """The cable's carrier, and an IPv6 address's check, come just before the start."""
    address = f"10.9.0.{rank + 1}/24" if version == 4 else f"fd09::{rank + 1}/64"
    with allsum.init("line:2", timeout=60) as comm:
        os.environ["ALLSUM_INTERFACES"] = "new"
        pids = comm.all_gather(os.getpid())
        if rank == 0:  # Linux is slow to mark a veth as running if its ends have one index.
            shell(f"ip link add new index 77 type veth peer name new index 77 netns {pids[1]}")
        comm.barrier()
        shell(f"ip addr add {address} dev new")
        shell("ip link set new up")
        comm.barrier()
    assert {link.interfaces for link in starts().links} == {("new", "new")}


@pytest.mark.parametrize("version", [4, 6])
def test_an_interface_that_has_just_come_up(version):
    hidden(comes_up, "line:2@50Mbit/s", version, options="--ip dual")


def has_a_label(rank):
    shell("ip addr flush dev link0")
    shell(f"ip addr add 10.9.0.{rank + 1}/24 dev link0 label link0:data")
    for wanted in ("link0", "link0:data"):
        os.environ["ALLSUM_INTERFACES"] = wanted
        starts("line:2")
        assert devices(starts()) == [["link0", "link0"]]


def test_a_labelled_address():
    hidden(has_a_label, "line:2@50Mbit/s", options="--forward none")


def twice(tmp_path, *pairs, **nodes):
    """Return the file of a network of two ranks, with two links between each pair."""
    links = [{"between": list(pair), "bandwidth": "50 Mbit/s"} for pair in pairs for _ in range(2)]
    path = tmp_path / "network.json"
    path.write_text(json.dumps({"ranks": ["a", "b"], "links": links, **nodes}))
    return path


def filters_strictly(rank, path, arp_ignore):
    settings = Path("/proc/sys/net/ipv4/conf")
    (settings / "all/rp_filter").write_text("1")
    for link in (2 * rank, 2 * rank + 1):
        (settings / f"link{link}/rp_filter").write_text("0")
        (settings / f"link{link}/arp_ignore").write_text(arp_ignore)
        shell(f"ip addr flush dev link{link}")
        shell(f"ip addr add 10.9.0.{link + 1}/24 dev link{link}")
    starts(path, address="10.9.0.1:29500")
    assert ["link0", "link2"] in devices(starts(address="10.9.0.1:29500"))


@pytest.mark.parametrize("arp_ignore", ["0", "1"])
def test_two_nics_on_one_subnet_under_strict_rp_filter(tmp_path, arp_ignore):
    path = twice(tmp_path, "as", "bs", switches=["s"])
    hidden(filters_strictly, path, path, arp_ignore, options="--forward none")


def meets_on_the_second_cable(rank):
    shell("ip addr flush dev link1")
    shell(f"ip addr add 198.18.9.{rank + 1}/24 dev link1")
    starts("line:2", address="198.18.9.1:29500")
    counters = psutil.net_io_counters(pernic=True)
    assert counters["link1"].bytes_sent > 10 * counters["link0"].bytes_sent


def test_a_given_network_uses_the_subnet_on_which_the_ranks_met(tmp_path):
    hidden(meets_on_the_second_cable, twice(tmp_path, "ab"), options="--forward none")


def counts_nothing(rank):
    names = [name for name in dir(_core.ConnectionCounters) if not name.startswith("_")]
    _core.tcp_counters = lambda _: SimpleNamespace(**dict.fromkeys(names, 0))
    assert all(near(link, 20) for link in starts().links)


def test_a_kernel_whose_tcp_counters_are_zero():
    hidden(counts_nothing, "line:2@20Mbit/s")
