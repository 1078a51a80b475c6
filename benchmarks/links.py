"""How true the emulator's links are: plain TCP streams against the nominal rate.

    python benchmarks/links.py [CONGESTION...]

Prints a Markdown table. The script starts itself as the ranks of each emulated network.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from allsum.network import load_network

PORT = 5000
MIB = 1 << 20
# What is measured, the network, and the ranks that send to rank 0 (0 itself sends to rank 1).
CASES = [
    ("one stream", "line:2@100Mbit/s", [1]),
    ("one stream", "line:2@1Gbit/s", [1]),
    ("both ways", "line:2@100Mbit/s", [0, 1]),
    ("one-way link", "cycle:3@100Mbit/s", [2]),
    ("7 into one port", "star:8@100Mbit/s", [1, 2, 3, 4, 5, 6, 7]),
]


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


def fetch(connection: socket.socket, size_bytes: int) -> float:
    """Return the seconds from asking for some bytes to having them."""
    buffer = bytearray(MIB)
    start = time.perf_counter()
    connection.sendall(size_bytes.to_bytes(8))
    while size_bytes:
        if not (count := connection.recv_into(buffer)):
            raise ConnectionError("the sender has gone")
        size_bytes -= count
    return time.perf_counter() - start


def measure(senders: list[int], bandwidth: float) -> str:
    """Return the goodput of a short and a long transfer, and the round trip during the long one."""
    streams, probe = [connect(rank) for rank in senders], connect(senders[0])
    shares, round_trips = [], []
    with ThreadPoolExecutor(len(streams)) as pool:
        for total in (MIB, MIB, int(bandwidth * 1.5)):
            time.sleep(0.05)
            start = time.perf_counter()
            flows = [pool.submit(fetch, stream, total // len(streams)) for stream in streams]
            while total > MIB and time.perf_counter() - start < 1.3:
                round_trips.append(fetch(probe, 1))
                time.sleep(0.02)
            for flow in flows:
                flow.result()
            shares.append(total / (time.perf_counter() - start) / bandwidth)
    return f"{shares[1]:.3f} | {shares[2]:.3f} | {statistics.median(round_trips) * 1e3:.1f} ms"


def be_rank(senders: list[int]) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    bandwidth = load_network(json.loads(os.environ["ALLSUM_NETWORK"])).links[0].bandwidth
    threading.Thread(target=serve, args=[socket.create_server(address(rank))], daemon=True).start()
    if rank == 0:
        for other in range(1, size):
            fetch(connect(other), 1)  # Nobody is still starting up while we measure.
        print(measure([sender for sender in senders if sender], bandwidth))
        return
    first = connect(0)
    with suppress(OSError):
        while rank == 1 and 0 in senders:
            fetch(first, 4 * MIB)
        first.recv(1)  # Returns when rank 0 has finished.


def main(algorithms: list[str]) -> None:
    print("| Case | Network | TCP | Goodput, 1 MiB | Goodput, 1.5 s | Loaded round trip |")
    print("|---|---|---|---|---|---|", flush=True)
    for name, network, senders in CASES:
        for algorithm in algorithms:
            launch = [sys.executable, "-m", "allsum", "run", "--emulate", network]
            rank = [sys.executable, __file__, "--rank", *map(str, senders)]
            command = [*launch, "--congestion", algorithm, "--", *rank]
            cells = subprocess.check_output(command, text=True, timeout=120).strip()
            print(f"| {name} | `{network}` | {algorithm} | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        be_rank([int(word) for word in sys.argv[2:]])
    else:
        main(sys.argv[1:] or ["cubic", "bbr"])
