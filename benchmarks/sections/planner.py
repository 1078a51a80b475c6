"""How fast the planner is, and how near it comes to the bound."""

import json
import random
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import allsum
from allsum.lab.job import Cluster
from allsum.network import parse_size
from allsum.planning.classical import BUILDERS
from allsum.planning.packing.tree_packing import packings
from allsum.plans import depth
from allsum.plans.simulator import simulate
from benchmarks.harness.ranks import on_ranks
from benchmarks.harness.tables import Output, RunOptions, heading, line
from benchmarks.harness.timing import timed


def uneven(shape: str) -> list[str]:
    """With a narrow spread of speeds nearly all links limit the rate; with a wide one, a few."""
    return [f"{shape},uneven={spread},seed={seed}" for seed, spread in enumerate((2, 4, 10), 1)]


# The name, the collective and the networks.
FAMILIES = [
    ("torus of 256", "all-reduce", uneven("torus:16x16")),
    ("torus of 1,024", "all-reduce", uneven("torus:32x32")),
    (
        "512 ranks on 16 switches",
        "all-reduce",
        [*uneven("dragonfly:4x4x32,uplink=8Gbit/s"), *uneven("dragonfly:1x16x32")],
    ),
    ("64 ranks, one-way links", "all-reduce", [f"one-way:{n}" for n in (4, 16, 63)]),
    ("8x8 torus", "all-gather", ["torus:8x8", *uneven("torus:8x8")]),
    ("16x16 torus", "all-gather", ["torus:16x16", *uneven("torus:16x16")]),
]
OTHERS = [
    ("fat-tree:128x32,oversubscription=4,uneven=2", "all-reduce"),
    ("servers:512x8,uneven=2", "all-gather"),
    ("torus:32x32,uneven=4", "all-gather"),
    ("torus:64x64,uneven=4", "broadcast"),
    ("torus:32x32,uneven=4", "gather"),
    ("torus:8x8,uneven=4", "all-to-all"),
    ("torus:16x16,uneven=4", "all-to-all"),
]
DENSE_AND_LARGE = [
    *(f"complete:{count}" for count in (48, 128, 400, 700)),
    "complete:256,uneven=4",
    "dragonfly:33x16x4",
    "fat-tree:8x16x32,spines=16",
    "torus:128x128,uneven=3,seed=3",
    "torus:128x128,uneven=4",
]
SMALL = ["hypercube:3", "star:16,uneven=4", "torus:4x4", "complete:8,uneven=4", "complete:16"]
SIZES = [
    ("torus:32x32", "64MiB"),
    ("torus:32x32,uneven=4", "64MiB"),
    ("torus:32x32@100Gbit/s,latency=2us", "64MiB"),
    ("torus:32x32@100Gbit/s,latency=2us,uneven=4", "64MiB"),
    *((f"{shape}@100Mbit/s", "1MiB") for shape in ("complete:8", "ring:8", "hypercube:3")),
    ("complete:8@100Mbit/s,uneven=4", "1MiB"),
    ("complete:8@100Mbit/s,uneven=4", "16KiB"),
]
LARGE = [
    "torus:64x64,uneven=4",
    "servers:512x8@100Gbit/s,ports=2,latency=5us",
    "rail-optimised:512x8,inner=150GB/s",
]


class CommandRun(NamedTuple):
    answer: dict[str, Any]  # What the command printed.
    seconds: float
    peak_mib: int

    @property
    def gap(self) -> float:
        return 1 - self.answer["rate"] / self.answer["tree_bound"]

    @property
    def cost(self) -> tuple[str, str]:
        return f"{self.seconds:.1f} s", f"{self.peak_mib} MiB"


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


def command(*words: str) -> CommandRun:
    """Time a whole `allsum` command. A child starts with its parent's peak memory, so the parent is
    a fresh process."""
    return on_ranks(Cluster(1), _time_command, words)[0]


def _time_command(words: tuple[str, ...]) -> CommandRun:
    whole = [sys.executable, "-m", "allsum", *words, "--json"]
    output, seconds = timed(partial(subprocess.check_output, whole))
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return CommandRun(json.loads(output), seconds, peak_kib >> 10)


def plan_command(network: str, collective: str) -> CommandRun:
    with tempfile.TemporaryDirectory() as folder:
        if network.startswith("one-way:"):
            path = Path(folder, "network.json")
            path.write_text(json.dumps(one_way(int(network.split(":")[1]))))
            network = str(path)
        return command("plan", network, "--collective", collective)


def percent(gap: float) -> str:
    return "0" if gap <= 1e-6 else f"{100 * gap:.2g}%"


def at_scale(options: RunOptions) -> Output:
    """The planner at scale

    Times and peak memory are those of one whole `allsum plan --json` command. The gap is how far
    the plan's rate is under the tree bound, and 0 means under a millionth.

    In the first table the families are `uneven=2`, `4` and `10`, and for all-gather the even torus
    too. The 16 switches are a full mesh, or a dragonfly of four groups. The one-way networks have
    4, 16 or 63 links out of each rank, at 100 to 1,000 Mbit/s.
    """
    columns = "Network", "Collective", "Gap", "Time", "Memory"
    yield heading(*columns, caption="The worst of each family:")
    for name, collective, networks in options.cases(FAMILIES, quick_index=3):
        runs = [plan_command(network, collective) for network in options.cases(networks)]
        worst = CommandRun({}, max(run.seconds for run in runs), max(run.peak_mib for run in runs))
        yield line(name, collective, percent(max(run.gap for run in runs)), *worst.cost)
    yield heading(*columns, "Trees or paths", "Hops", caption="Single networks:")
    for network, collective in options.cases(OTHERS, quick_index=4):
        run = plan_command(network, collective)
        trees = f"{run.answer['trees']:,}", run.answer["depth"]
        yield line(f"`{network}`", collective, percent(run.gap), *run.cost, *trees)


def dense_and_large(options: RunOptions) -> Output:
    """Dense meshes and the largest networks

    One whole `allsum plan --json` command for an all-reduce, with default options, and one run of
    each. The gap is how far the plan's rate is under the tree bound, and 0 means under a millionth.
    On the dragonfly and the fat tree a classical plan meets the bound, and is returned however deep
    it is. Above 4,096 machines the search gets extra work only until it is within 1%, so a gap just
    under 1% shows where it stopped. `seed=3` is the slowest of three such tori.
    """
    yield heading("Network", "Ranks", "Gap", "Time", "Memory", "Trees", "Hops")
    for network in options.cases(DENSE_AND_LARGE):
        run = command("plan", network)
        ranks, trees, hops = (f"{run.answer[key]:,}" for key in ("ranks", "trees", "depth"))
        yield line(f"`{network}`", ranks, percent(run.gap), *run.cost, trees, hops)


def small_networks(options: RunOptions) -> Output:
    """Planning small networks

    A job plans on first use. This is the time of all packings for one collective, once NumPy and
    HiGHS are loaded. One run of each.
    """
    collectives = "all-reduce", "all-gather", "broadcast"
    yield heading("Network", *map(str.capitalize, collectives))
    allsum.plan("ring:3")
    for shape in options.cases(SMALL):
        runs = (timed(partial(packings, allsum.load_network(shape), name)) for name in collectives)
        yield line(f"`{shape}`", *(f"{1000 * seconds:.0f} ms" for _, seconds in runs))


def for_a_size(options: RunOptions) -> Output:
    """Packings for a size

    Simulated speed of an all-reduce, as a share of the tree bound: for the packing of the highest
    rate, for the packing that the planner chooses for the size, and for the best classical
    algorithm. Deep trees take time to fill their pipelines, so a simpler packing can be faster.
    """
    yield heading("Network", "Size", "Highest rate", "Chosen", "Its trees", "Best classical")
    for shape, size in options.cases(SIZES, quick_index=-1):
        network, size_bytes = allsum.load_network(shape), parse_size(size)
        plans = packings(network, "all-reduce")
        ideal = size_bytes / plans[0].tree_bound
        shares = [ideal / simulate(plan, size_bytes) for plan in plans]
        chosen = plans[shares.index(max(shares))]
        classical = {name: allsum.plan(network, algorithm=name, size=size) for name in BUILDERS}
        best, name = max((ideal / simulate(p, size_bytes), name) for name, p in classical.items())
        trees = f"{len(chosen.trees)}, {depth(chosen)} hops"
        figures = f"{shares[0]:.2f}", f"{max(shares):.2f}", trees, f"{best:.2f} ({name})"
        yield line(f"`{shape}`", size, *figures)


def large_plans(options: RunOptions) -> Output:
    """Large plans

    Whole commands for 4,096 ranks, one run of each. The plans that are verified are for the torus.
    """
    yield heading("Command", "Time", "Peak memory", "Result")
    networks = ["torus:4x4,uneven=4"] if options.quick else LARGE
    for network in networks:
        run = command("compare", network)
        times = {name: result["time"] for name, result in run.answer.items()}
        own_s, other = times.pop("trees"), min(times, key=times.__getitem__)
        result = f"`trees` is {times[other] / own_s:.1f} times as fast as the next"
        if own_s > times[other]:
            result = f"`trees` takes {100 * (own_s / times[other] - 1):.2g}% longer than `{other}`"
        yield line(f"`allsum compare {network}`", *run.cost, result)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        for algorithm in ("ring", "2d-hra"):
            allsum.plan(networks[0], algorithm=algorithm).save(file.name)
            size = f"a file of {Path(file.name).stat().st_size / 1e6:.1f} MB"
            yield line(
                f"`allsum verify` of `{algorithm}`", *command("verify", file.name).cost, size
            )
