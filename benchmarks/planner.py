"""How fast and how near the bound the planner is.

    python benchmarks/planner.py [targets] [others] [small] [sizes]

Prints a Markdown table for each part, or for all. Exits with 1 if a target is missed.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import allsum
from allsum.network import parse_size
from allsum.planning.classical import BUILDERS
from allsum.planning.packing.tree_packing import packings
from allsum.plans import COLLECTIVES, depth
from allsum.plans.simulator import simulate

MOST_BYTES = 4 << 30


def uneven(shape: str) -> list[str]:
    """With a narrow spread of speeds nearly all links limit the rate; with a wide one, a few."""
    return [f"{shape},uneven={spread},seed={seed}" for seed, spread in enumerate((2, 4, 10), 1)]


# The name, the collective, the networks, and the most gap and seconds for any of them.
TARGETS = [
    ("torus of 256", "all-reduce", uneven("torus:16x16"), 1e-4, 5),
    ("torus of 1,024", "all-reduce", uneven("torus:32x32"), 0.01, 10),
    ("torus of 4,096", "all-reduce", uneven("torus:64x64"), 0.02, 60),
    (
        "512 ranks on 16 switches",
        "all-reduce",
        [*uneven("dragonfly:4x4x32,uplink=8Gbit/s"), *uneven("dragonfly:1x16x32")],
        0.01,
        30,
    ),
    ("64 ranks, one-way links", "all-reduce", [f"one-way:{n}" for n in (4, 16, 63)], 0.01, 20),
    ("8x8 torus", "all-gather", ["torus:8x8", *uneven("torus:8x8")], 1e-6, 2),
    ("16x16 torus", "all-gather", ["torus:16x16", *uneven("torus:16x16")], 0.005, 5),
]
OTHERS = [
    ("complete:64,uneven=4", "all-reduce"),
    ("fat-tree:128x32,oversubscription=4,uneven=2", "all-reduce"),
    ("servers:512x8,uneven=2", "all-gather"),
    ("torus:32x32,uneven=4", "all-gather"),
    ("torus:64x64,uneven=4", "broadcast"),
    ("torus:32x32,uneven=4", "gather"),
    ("torus:8x8,uneven=4", "all-to-all"),
    ("torus:16x16,uneven=4", "all-to-all"),
]
SMALL = ["hypercube:3", "star:16,uneven=4", "torus:4x4", "complete:8,uneven=4", "complete:16"]
SIZES = [
    *((f"torus:32x32{u}{t}", "64MiB") for u in ("", ",uneven=4") for t in ("", ",latency=5us")),
    ("torus:32x32@100Gbit/s,latency=2us", "64MiB"),
    ("torus:32x32@100Gbit/s,latency=2us,uneven=4", "64MiB"),
    *((f"{shape}@100Mbit/s", "1MiB") for shape in ("complete:8", "ring:8", "hypercube:3")),
    ("complete:8@100Mbit/s,uneven=4", "1MiB"),
    ("complete:8@100Mbit/s,uneven=4", "16KiB"),
]


@dataclass(frozen=True)
class Run:
    gap: float
    seconds: float
    peak_bytes: int
    trees: int
    hops: int


def one_way(degree: int) -> dict[str, object]:
    """Link each of 64 ranks to the next and to random others, at 100 to 1,000 Mbit/s."""
    rng, ranks = random.Random(degree), [f"r{rank}" for rank in range(64)]
    links = [
        {"from": name, "to": ranks[(rank + step) % 64], "bandwidth": f"{speed} Mbit/s"}
        for rank, name in enumerate(ranks)
        for step in (1, *rng.sample(range(2, 64), degree - 1))
        for speed in [rng.randint(100, 1000)]
    ]
    return {"ranks": ranks, "links": links}


def command(network: str, collective: str) -> Run:
    """Time the whole of `allsum plan`, from the interpreter's start."""
    with tempfile.TemporaryDirectory() as folder:
        if network.startswith("one-way:"):
            path = Path(folder, "network.json")
            path.write_text(json.dumps(one_way(int(network.split(":")[1]))))
            network = str(path)
        words = [sys.executable, "-m", "allsum", "plan", network, "--collective", collective]
        start = time.perf_counter()
        with subprocess.Popen([*words, "--json"], stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    result = json.loads(output)
    gap = 1 - result["rate"] / result["tree_bound"]
    return Run(gap, seconds, usage.ru_maxrss * 1024, result["trees"], result["depth"])


def percent(gap: float) -> str:
    return "0" if gap <= 1e-6 else f"{100 * gap:.2g}%"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def targets() -> bool:
    head("Network", "Collective", "Gap", "Time", "Memory", "Target", "Met")
    all_met = True
    for name, collective, networks, most_gap, most_seconds in TARGETS:
        runs = [command(network, collective) for network in networks]
        gap, seconds = max(run.gap for run in runs), max(run.seconds for run in runs)
        peak = max(run.peak_bytes for run in runs)
        met = gap <= most_gap and seconds <= most_seconds and peak < MOST_BYTES
        figures = percent(gap), f"{seconds:.1f} s", f"{peak >> 20} MiB"
        target = f"{percent(most_gap)} in {most_seconds} s"
        row(name, collective, *figures, target, "yes" if met else "no")
        all_met &= met
    return all_met


def others() -> bool:
    head("Network", "Collective", "Gap", "Time", "Memory", "Trees or paths", "Hops")
    for network, collective in OTHERS:
        run = command(network, collective)
        figures = percent(run.gap), f"{run.seconds:.1f} s", f"{run.peak_bytes >> 20} MiB"
        row(f"`{network}`", collective, *figures, f"{run.trees:,}", run.hops)
    return True


def small() -> bool:
    head("Network", "All-reduce", "All-gather", "Broadcast")
    allsum.plan("ring:3")
    for network in SMALL:
        times = []
        for collective in ("all-reduce", "all-gather", "broadcast"):
            start = time.perf_counter()
            packings(allsum.load_network(network), collective)
            times.append(f"{1000 * (time.perf_counter() - start):.0f} ms")
        row(f"`{network}`", *times)
    return True


def sizes() -> bool:
    head("Network", "Size", "Highest rate", "Chosen", "Its trees", "Best classical")
    all_met = True
    for shape, size in SIZES:
        network, size_bytes = allsum.load_network(shape), parse_size(size)
        plans = packings(network, "all-reduce")
        ideal = size_bytes / plans[0].tree_bound
        shares = [ideal / simulate(plan, size_bytes) for plan in plans]
        chosen = plans[shares.index(max(shares))]
        arguments = network, chosen.graph, COLLECTIVES["all-reduce"], None, size_bytes
        rival, name = max(
            (ideal / simulate(build(*arguments), size_bytes), name)
            for name, build in BUILDERS.items()
        )
        trees = f"{len(chosen.trees)}, {depth(chosen)} hops"
        figures = f"{shares[0]:.2f}", f"{max(shares):.2f}", trees, f"{rival:.2f} ({name})"
        row(f"`{shape}`", size, *figures)
        all_met &= max(shares) > rival or size != "64MiB"
    return all_met


if __name__ == "__main__":
    parts = {part.__name__: part for part in (targets, others, small, sizes)}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    results = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(results))
