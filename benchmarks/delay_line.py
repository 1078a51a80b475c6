"""What the emulator's delay line carries, how true its delay is, and what it costs.

    python benchmarks/delay_line.py

Prints a Markdown table. The script starts itself as the ranks of each emulated network. Every rank
fetches from each neighbour at once, so every link is full both ways.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from links import MIB, address, connect, fetch, serve

from allsum.network import load_network

CASES = [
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


def line_seconds() -> float:
    """Return the CPU time of the delay line, a thread of our supervisor."""
    for task in Path(f"/proc/{os.getppid()}/task").iterdir():
        if (task / "comm").read_text() == "delay line\n":
            return int((task / "schedstat").read_text().split()[0]) / 1e9
    return 0.0


def resent_segments() -> int:
    names, values = (
        line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if "Tcp:" in line
    )
    return int(values[names.index("RetransSegs")])


def common_start(folder: Path, rank: int, size: int) -> float:
    """Wait for every rank, and return when the last was ready."""
    (folder / str(rank)).touch()
    while len(marks := list(folder.iterdir())) < size:
        time.sleep(0.05)
    return max(mark.stat().st_mtime for mark in marks) + 0.1


def be_rank(folder: Path) -> None:
    rank = int(os.environ["RANK"])
    network = load_network(json.loads(os.environ["ALLSUM_NETWORK"]))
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
    trips = [fetch(streams[0], 1) for _ in range(20 if rank == 0 else 0)]
    sample(LOAD_FROM)
    for index in range(len(streams)):
        threading.Thread(target=pull, args=[index], daemon=True).start()
    seconds, size, line, idle = (
        end - begin for begin, end in zip(sample(MEASURE_FROM), sample(MEASURE_TO), strict=True)
    )
    share = size / seconds / len(streams) / network.links[0].bandwidth
    busy = psutil.cpu_count() - idle / seconds
    print(json.dumps([trips, share, resent_segments(), line / seconds, busy]))
    sample(MEASURE_TO + 0.3)
    os._exit(0)


def main() -> None:
    print("| Network | MTU | Idle round trip | Goodput | Resent | Cores: line | Cores: all |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for network, mtu in CASES:
        launch = [sys.executable, "-m", "allsum", "run", "--emulate", network, "--mtu", str(mtu)]
        with tempfile.TemporaryDirectory() as folder:
            command = [*launch, "--congestion", "cubic", "--", sys.executable, __file__, folder]
            lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
        trips, shares, resent, line, busy = zip(*map(json.loads, lines), strict=True)
        print(
            f"| `{network}` | {mtu} | {statistics.median(max(trips)) * 1e3:.2f} ms "
            f"| {statistics.mean(shares):.3f} | {sum(resent)} | {max(line):.2f} "
            f"| {statistics.median(busy):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        be_rank(Path(sys.argv[1]))
    else:
        main()
