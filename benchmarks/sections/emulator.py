"""How true the emulator's links are, measured with plain TCP streams."""

import os
import socket
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from allsum.lab.bench.timing import time_calls
from allsum.network import Network
from benchmarks.harness.ranks import emulated, on_ranks
from benchmarks.harness.tables import MIB, Output, RunOptions, heading, line

PORT = 5000
# What is measured, the network, and the ranks that send to rank 0 (0 itself sends to rank 1).
LINK_CASES = [
    ("one stream", "line:2@100Mbit/s", [1]),
    ("one stream", "line:2@1Gbit/s", [1]),
    ("both ways", "line:2@100Mbit/s", [0, 1]),
    ("one-way link", "cycle:3@100Mbit/s", [2]),
    ("7 into one port", "star:8@100Mbit/s", [1, 2, 3, 4, 5, 6, 7]),
]
DELAY_CASES = [
    ("line:2@200Mbit/s", 9000),
    ("line:2@200Mbit/s,latency=25ms", 9000),
    ("line:2@200Mbit/s,latency=25ms", 1500),
    ("line:2@1Gbit/s,latency=5ms", 9000),
    ("ring:16@50Mbit/s", 9000),
    ("ring:16@50Mbit/s,latency=5ms", 9000),
    ("ring:16@50Mbit/s,latency=1ms", 9000),
    ("ring:16@10Mbit/s,latency=1ms", 9000),
]
# Seconds after the ranks' common start: idle round trips, then a warm-up, then the measurement.
LOAD_FROM, MEASURE_FROM, MEASURE_TO = 1.2, 2.7, 5.0


def address(rank: int) -> tuple[str, int]:
    return f"198.19.0.{rank + 1}", PORT


def connect(rank: int) -> socket.socket:
    deadline = time.monotonic() + 30
    while True:
        try:
            connection = socket.create_connection(address(rank), timeout=30)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection


def serve(server: socket.socket) -> None:
    """Answer each 8-byte request with that many bytes."""

    def answer(connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ConnectionError):
            while request := connection.recv(8, socket.MSG_WAITALL):
                connection.sendall(bytes(int.from_bytes(request)))

    while True:
        threading.Thread(target=answer, args=[server.accept()[0]], daemon=True).start()


def fetch(connection: socket.socket, size_bytes: int) -> None:
    """Ask for some bytes, and receive them."""
    buffer = bytearray(min(size_bytes, MIB))
    connection.sendall(size_bytes.to_bytes(8))
    while size_bytes:
        if not (count := connection.recv_into(buffer)):
            raise ConnectionError("the sender has gone")
        size_bytes -= count


def links(options: RunOptions) -> Output:
    """Emulated links

    The goodput of plain TCP as a share of a link's nominal rate, for a short and a long transfer,
    and the median round trip during the long one. A link's bandwidth counts Ethernet, IP and TCP
    headers, so goodput tops out at 0.99 of it, but for the burst that an idle link lets through.
    """
    yield heading("Case", "Network", "TCP", "Goodput, 1 MiB", "Goodput, 1.5 s", "Loaded round trip")
    for name, network, senders in options.cases(LINK_CASES, quick_index=2):
        for algorithm in options.cases(["cubic", "bbr"]):
            cluster = emulated(network, congestion=algorithm)
            bandwidth = cluster.emulation.network.links[0].bandwidth
            cells = on_ranks(cluster, _serve_or_measure, senders, bandwidth)[0]
            yield line(name, f"`{network}`", algorithm, *cells)


def _serve_or_measure(senders: list[int], bandwidth: float) -> list[str]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    threading.Thread(target=serve, args=[socket.create_server(address(rank))], daemon=True).start()
    if rank == 0:
        for other in range(1, size):
            fetch(connect(other), 1)  # Nobody is still starting up while we measure.
        return _measure([sender for sender in senders if sender], bandwidth)
    first = connect(0)
    with suppress(OSError):
        while rank == 1 and 0 in senders:
            fetch(first, 4 * MIB)
        first.recv(1)  # Returns when rank 0 has finished.
    return []


def _measure(senders: list[int], bandwidth: float) -> list[str]:
    streams, probe = [connect(rank) for rank in senders], connect(senders[0])
    shares, round_trips = [], []

    def transfer(total: int) -> None:
        probe_until = time.monotonic() + (1.3 if total > MIB else 0)
        flows = [pool.submit(fetch, stream, total // len(streams)) for stream in streams]
        while time.monotonic() < probe_until:
            round_trips.append(time_calls(partial(fetch, probe, 1)))
            time.sleep(0.02)
        for flow in flows:
            flow.result()

    with ThreadPoolExecutor(len(streams)) as pool:
        for total in (MIB, MIB, int(bandwidth * 1.5)):
            time.sleep(0.05)
            shares.append(f"{total / time_calls(partial(transfer, total)) / bandwidth:.3f}")
    return [*shares[1:], f"{statistics.median(round_trips) * 1e3:.1f} ms"]


def delay_line(options: RunOptions) -> Output:
    """The delay line

    Every link is filled both ways with cubic, and measured for 2.3 s. Goodput is a share of the
    nominal rate, and resent segments are counted over the whole run. The delay line's thread is
    also charged for the receivers' TCP work; "all" is the whole machine, with the ranks.
    """
    cores = "Cores: line", "Cores: all"
    yield heading("Network", "MTU", "Idle round trip", "Goodput", "Resent", *cores)
    for network, mtu in options.cases(DELAY_CASES, quick_index=1):
        cluster = emulated(network, mtu=mtu, congestion="cubic")
        with tempfile.TemporaryDirectory() as folder:
            results = on_ranks(cluster, _fill_links, cluster.emulation.network, Path(folder))
        trips, shares, resent, line_cores, busy = zip(*results, strict=True)
        yield line(
            f"`{network}`",
            mtu,
            f"{statistics.median(trips[0]) * 1e3:.2f} ms",
            f"{statistics.mean(shares):.3f}",
            sum(resent),
            f"{max(line_cores):.2f}",
            f"{statistics.median(busy):.2f}",
        )


def line_seconds() -> float:
    """Return the CPU time of the delay line, a thread of our supervisor."""
    for task in Path(f"/proc/{os.getppid()}/task").iterdir():
        if (task / "comm").read_text() == "delay line\n":
            return int((task / "schedstat").read_text().split()[0]) / 1e9
    return 0.0


def resent_segments() -> int:
    names, values = (
        row.split() for row in Path("/proc/net/snmp").read_text().splitlines() if "Tcp:" in row
    )
    return int(values[names.index("RetransSegs")])


def common_start(folder: Path, rank: int, size: int) -> float:
    """Wait for every rank, and return when the last was ready."""
    (folder / str(rank)).touch()
    while len(marks := list(folder.iterdir())) < size:
        time.sleep(0.05)
    return max(mark.stat().st_mtime for mark in marks) + 0.1


def _fill_links(network: Network, folder: Path) -> tuple[list[float], float, int, float, float]:
    rank = int(os.environ["RANK"])
    server = socket.create_server(address(rank))
    threading.Thread(target=serve, args=[server], daemon=True).start()
    streams = [connect(target) for source, target in network.arcs if source == rank]
    start = common_start(folder, rank, len(network.ranks))
    received = [0] * len(streams)

    def pull(index: int) -> None:
        buffer = bytearray(MIB)
        streams[index].sendall((16 * MIB).to_bytes(8) * 100)
        with suppress(ConnectionError):
            while count := streams[index].recv_into(buffer):
                received[index] += count

    def sample(moment: float) -> tuple[float, int, float, float]:
        time.sleep(max(0, start + moment - time.time()))
        return time.time(), sum(received), line_seconds(), psutil.cpu_times().idle

    sample(0)
    trips = [time_calls(partial(fetch, streams[0], 1)) for _ in range(20 if rank == 0 else 0)]
    sample(LOAD_FROM)
    for index in range(len(streams)):
        threading.Thread(target=pull, args=[index], daemon=True).start()
    seconds, size, line_s, idle = (
        end - begin for begin, end in zip(sample(MEASURE_FROM), sample(MEASURE_TO), strict=True)
    )
    share = size / seconds / len(streams) / network.links[0].bandwidth
    busy = psutil.cpu_count() - idle / seconds
    result = trips, share, resent_segments(), line_s / seconds, busy
    sample(MEASURE_TO + 0.3)
    return result
