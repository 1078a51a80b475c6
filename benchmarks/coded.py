"""The coded ring's targets, on emulated broadcast rings.

    python benchmarks/coded.py [speed] [bytes] [loss] [pacing]

Prints Markdown tables. The script starts itself as the ranks of each ring. Every result is checked.
"""

import json
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np
import psutil

import allsum
from allsum.coded import Ring

KIB = 1 << 10
REPEATS = 3


class Case(NamedTuple):
    nodes: int = 12
    load: int = 2
    distance: int = 1
    collective: str = "all_gather"
    scheme: str = "coded"  # Or "uncoded", or "tcp" for the communicator's own collective.
    placement: str = "cyclic"
    mbit: int = 100
    value_bytes: int = 512 * KIB
    latency: str = "0ms"
    options: str = ""

    def __str__(self) -> str:
        name = self.collective.replace("_", "-") + ", spread" * (self.placement == "spread")
        return f"{name} | {self.nodes}, {self.load}, {self.distance}"


class Result(NamedTuple):
    first_s: float
    seconds: float
    ideal_s: float  # The load times the value size, at the transmitter's rate.
    excess: float  # The worst interface's bytes in the worst call, over the load's, less one.


def value(case: Case, file: int) -> np.ndarray:
    rows = case.nodes if case.collective == "all_to_all" else 1
    data = np.random.default_rng(file).bytes(rows * case.value_bytes)
    return np.frombuffer(data, np.uint8).reshape(rows, -1)


def rank_main(case: Case) -> None:
    comm = allsum.init(timeout=120)
    options = {"placement": case.placement, "coded": case.scheme == "coded"}
    ring = Ring(comm, case.load, case.distance, transport="multicast", **options)
    values = {file: value(case, file) for file in ring.files}
    expected = b"".join(
        (rows := value(case, file))[comm.rank % len(rows)].tobytes() for file in range(comm.size)
    )

    def sent() -> int:
        return psutil.net_io_counters(pernic=True)[f"link{comm.rank}"].bytes_sent

    worst = np.zeros((1 + REPEATS, 2))
    for row in worst:
        before = sent()
        comm.barrier()
        start = time.perf_counter()
        if case.scheme == "tcp":
            out = getattr(comm, case.collective)(values[comm.rank])
        else:
            out = getattr(ring, case.collective)(values)
        row[:] = time.perf_counter() - start, sent() - before
        comm.barrier()
        if out.tobytes() != expected or ring.traffic.link_bytes:
            sys.exit("the result is wrong, or did not come by multicast")
    times, counts = comm.all_reduce(worst, "max").T
    due = float(ring.schedule(case.collective).communication_load) * case.value_bytes
    if comm.rank == 0:
        ideal_s = due * 8 / (case.mbit * 1e6)
        print(json.dumps([times[0], statistics.median(times[1:]), ideal_s, counts.max() / due - 1]))


def measure(case: Case) -> Result:
    network = f"broadcast-ring:{case.nodes}@{case.mbit}Mbit/s"
    network += f",distance={case.distance},latency={case.latency}"
    command = [sys.executable, "-m", "allsum", "run", "--emulate", network, *case.options.split()]
    command += ["--", sys.executable, __file__, "--rank", json.dumps(case)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True)
    return Result(*json.loads(done.stdout))


def table(*names: str) -> None:
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names), flush=True)


def speed() -> None:
    table("All-gather of 512 KiB; N, r, d = 12, 2, 1", "Time", "Over coded", "Transmitter in use")
    coded = measure(Case())
    for name, result in (
        ("coded", coded),
        ("uncoded, same transport", measure(Case(scheme="uncoded"))),
    ):
        ratio, used = result.seconds / coded.seconds, result.ideal_s / result.seconds
        print(f"| {name} | {result.seconds:.3f} s | {ratio:.2f} | {used:.2f} |")
    plain = measure(Case(scheme="tcp")).seconds
    print(f"| `comm.all_gather`, TCP | {plain:.3f} s | {plain / coded.seconds:.2f} | |")


def sent_bytes() -> None:
    table("Collective", "N, r, d", "Excess, MTU 9000", "Excess, MTU 1500")
    for case in (
        Case(),
        Case(8, 2, 3),
        Case(8, 3, 1, "all_to_all"),
        Case(8, 4, 1, "all_to_all", placement="spread"),
    ):
        both = [measure(case._replace(options=f"--mtu {mtu}")).excess for mtu in (9000, 1500)]
        print(f"| {case} | {both[0]:.1%} | {both[1]:.1%} |", flush=True)


def loss() -> None:
    table("Lost", "Duplicated", "Reordered", "Time", "Excess bytes")
    for lost, doubled, reordered in ((0, 5, 5), (5, 0, 0), (5, 5, 5), (20, 5, 5)):
        options = f"--loss {lost}% --duplicate {doubled}% --reorder {reordered}% --spare-tcp"
        result = measure(Case(options=f"{options} --seed 1"))
        shares = f"{lost}% | {doubled}% | {reordered}%"
        print(f"| {shares} | {result.seconds:.3f} s | {result.excess:.0%} |", flush=True)


def pacing() -> None:
    table("Transmitter", "Latency", "Value", "In use, first call", "Later", "Excess bytes")
    for mbit, latency, kib in (
        (2, "0ms", 128),
        (20, "0ms", 512),
        (100, "10ms", 4096),
        (1000, "0ms", 16384),
    ):
        result = measure(Case(6, mbit=mbit, latency=latency, value_bytes=kib * KIB))
        used = f"{result.ideal_s / result.first_s:.2f} | {result.ideal_s / result.seconds:.2f}"
        print(
            f"| {mbit} Mbit/s | {latency} | {kib} KiB | {used} | {result.excess:.1%} |", flush=True
        )


PARTS = {"speed": speed, "bytes": sent_bytes, "loss": loss, "pacing": pacing}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank_main(Case(*json.loads(sys.argv[2])))
    elif set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
