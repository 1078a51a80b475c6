"""`Ring` on emulated machines, where only a node's neighbours hear it."""

import shutil
import subprocess

import psutil
import pytest
from coded.test_ring import check_exchange, check_gather
from lab.support import needs_namespaces
from runtime.ranks import caught, run_emulated

from allsum.coded import Ring, transfer
from allsum.lab import faults

VALUE_BYTES = 512 << 10

pytestmark = needs_namespaces


def counted(comm):
    def sent():
        return psutil.net_io_counters(pernic=True)[f"link{comm.rank}"].bytes_sent

    ring = Ring(comm, 2, 2, transport="multicast")
    for check, load in ((check_gather, 1), (check_exchange, 3)):
        before = sent()
        check(comm, ring, (VALUE_BYTES,))
        assert 1 < (sent() - before) / (load * VALUE_BYTES) < 1.1

    too_far = Ring(comm, 2, 3)
    check_exchange(comm, too_far, (1000,))
    assert (too_far.transport, too_far.traffic.link_bytes) == ("tcp", 4000)


def test_each_packet_leaves_once_and_what_is_out_of_reach_goes_by_tcp():
    result = run_emulated(counted, "broadcast-ring:6@50Mbit/s,distance=2", options=["--mtu=1500"])
    assert result.stderr.count("coding saves nothing") == 1


def impaired(comm):
    ring, repaired = Ring(comm, 2, transport="multicast"), 0
    for count in (1, 3000, 1, 200_001):
        for check in (check_gather, check_exchange):
            check(comm, ring, (count,))
            assert ring.traffic.link_bytes == 0
            repaired += ring.traffic.repaired
    # One neighbour or the other misses a tenth of 560 datagrams, and only those go again.
    assert 10 < repaired < 200


def test_loss_duplicates_and_reordering():
    options = "--loss 5% --duplicate 5% --reorder 5% --seed 1 --mtu 1500"
    run_emulated(impaired, "broadcast-ring:5@50Mbit/s", options=options.split())


def short_queue(comm):
    shape = f"tc qdisc replace dev link{comm.rank} root tbf rate 10mbit burst 4kb limit 12kb"
    subprocess.run(shape.split(), check=True)
    ring = Ring(comm, transport="multicast")
    for _ in range(2):
        check_gather(comm, ring, (VALUE_BYTES,))
    assert ring.traffic.datagram_bytes < 1.5 * ring.traffic.broadcast_bytes
    comm.timeout = 1
    assert isinstance(caught(check_gather, comm, ring, (16 * VALUE_BYTES,)), TimeoutError)


@pytest.mark.skipif(not shutil.which("tc"), reason="no tc")
def test_pacing_finds_a_slow_transmitter_that_drops_what_it_cannot_send():
    run_emulated(short_queue, "broadcast-ring:3", options=["--mtu=1500"])


def goes_deaf(comm):
    ring = Ring(comm)
    check_gather(comm, ring, (10_000,))
    assert ring.transport == "multicast"
    transfer._STALL_TIMEOUT_S = (0.5, 0.5)
    if comm.rank == 2:
        faults.drop_multicast(2)
    for _ in range(2):
        check_gather(comm, ring, (10_000,))
        assert ring.transport == "tcp"


def test_multicast_that_fails_in_a_call_gives_way_to_tcp():
    stderr = run_emulated(goes_deaf, "broadcast-ring:4").stderr
    assert "stalled" in stderr
    assert "multicast from ranks 1, 3 does not reach" in stderr


def cables(comm):
    assert "no single interface" in str(caught(Ring, comm, transport="multicast"))


def test_separate_cables_are_no_broadcast_medium():
    run_emulated(cables, "ring:3")


def shared_machines(comm):
    check_exchange(comm, Ring(comm, transport="multicast"), (100_000,))
    local = comm.split(comm.rank // 2)
    ring, before = Ring(local, transport="multicast"), psutil.net_io_counters(pernic=True)["lo"]
    check_gather(local, ring, (100_000,))
    assert psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before.bytes_sent > 100_000


def test_ranks_may_share_machines_on_ipv6_and_a_ring_within_one_uses_loopback():
    run_emulated(shared_machines, "star:2", options=["-n", "4", "--ip", "6"])
