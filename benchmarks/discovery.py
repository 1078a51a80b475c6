"""Measures what a job with no network file gets, and what finding the network costs.

    python benchmarks/discovery.py [speed|cost] [--only WORD] [--against gloo]

Every network is emulated, and hidden from the ranks. Run it on an idle machine.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import allsum
from allsum.lab.bench import Settings, bench_launched
from allsum.lab.job import Cluster, Emulation
from allsum.network import format_bandwidth, format_size

MIB = 1 << 20


def network_of(size, links):
    """Links are (end, end, Mbit/s), where a number is a rank and a word is a switch."""
    switches = sorted({end for link in links for end in link[:2] if isinstance(end, str)})
    entries = [{"between": [a, b], "bandwidth": f"{rate} Mbit/s"} for a, b, rate in links]
    return {"ranks": list(range(size)), "switches": switches, "links": entries}


def mixture(seed):
    """A switch with uneven ports, perhaps a second for some machines, and a few cables."""
    rng = random.Random(seed)
    size = rng.randint(4, 7)
    links = [(rank, "s", rng.choice([25, 50, 100])) for rank in range(size)]
    if rng.random() < 0.5:
        links += [(rank, "t", 100) for rank in rng.sample(range(size), 3)]
    links += [(*rng.sample(range(size), 2), rng.randrange(30, 200)) for _ in range(size - 2)]
    return network_of(size, links)


INTERLEAVED = [(rank, f"site{rank % 2}", 200) for rank in range(6)] + [("site0", "site1", 20)]
SWITCH_AND_CABLES = [(rank, "s", 25) for rank in range(6)] + [(r, r + 1, 200) for r in (0, 1, 3, 4)]
FAR = "sites:2x3@400Mbit/s,uplink=200Mbit/s,uplink-latency="

# Title, network, size, the least share of the tree bound, and who forwards IP.
SPEED = [
    ("4 machines on two switches", "rails:4x2@100Mbit/s", 16 * MIB, 0.85, "routed"),
    ("ring of 8, no forwarding", "ring:8@100Mbit/s", 16 * MIB, 0.85, "none"),
    ("two sites of 3, interleaved", network_of(6, INTERLEAVED), 4 * MIB, 0.85, "routed"),
    ("uneven cables", Path(__file__).with_name("uneven-6.json"), 8 * MIB, 0.8, "routed"),
    ("slow switch, fast cables", network_of(6, SWITCH_AND_CABLES), 8 * MIB, 0.8, "routed"),
    *((f"random mixture {seed}", mixture(seed), 8 * MIB, 0.8, "routed") for seed in range(1, 5)),
    ("two sites, 50 ms round trip", FAR + "25ms", 64 * MIB, 0.8, "routed"),
    ("two sites, 50 ms each way", FAR + "50ms", 64 * MIB, 0.8, "routed"),
    ("one plain switch", "star:8@100Mbit/s", 8 * MIB, None, "routed"),
]
COST = [
    "star:8@100Mbit/s",
    "ring:8@100Mbit/s",
    "complete:8@50Mbit/s",
    "rails:8x2@100Mbit/s",
    "sites:2x4@200Mbit/s,uplink=20Mbit/s",
    "sites:2x4@400Mbit/s,uplink=200Mbit/s,uplink-latency=25ms",
    "star:64@25Mbit/s",
    "torus:8x8@10Mbit/s",
    "sites:4x16@25Mbit/s,uplink=100Mbit/s",
]


def speed(only, against):
    print("| Network | Size | Tree bound | allsum | Gloo | Target |\n" + "|---" * 6 + "|")
    for title, source, size, target, forward in (row for row in SPEED if only in row[0]):
        network = allsum.load_network(source)
        cluster = Cluster(len(network.ranks), Emulation(network, hidden=True, forward=forward))
        # Without forwarding Gloo has only the management network. Far sites are run without it.
        peers = against if forward != "none" and not str(source).startswith(FAR) else []
        # A near tie needs enough samples for the median to leave out the first, which plans.
        rounds, seconds = (3, 1.5) if target else (5, 8.0)
        rows = list(
            bench_launched(cluster, Settings(["all-reduce"], [size], peers, rounds, seconds))
        )
        assert not any(row.wrong for row in rows)
        shares = {row.library: row.share for row in rows}
        least = target or shares.get("gloo", 0)
        verdict = f"{target or 'Gloo'}, {'met' if shares['allsum'] >= least else '**missed**'}"
        gloo = f"{shares['gloo']:.3f}" if peers else ""
        bound = format_bandwidth(rows[0].tree_bound)
        cells = title, format_size(size), bound, f"{shares['allsum']:.3f}", gloo, verdict
        print(f"| {' | '.join(cells)} |", flush=True)


def cost(only):
    print(
        "| Network | Given | Measured | Cached | Predicted rate over the true |\n"
        + "|---" * 5
        + "|"
    )
    for shape in (shape for shape in COST if only in shape):
        with tempfile.TemporaryDirectory() as cache:
            command = ["-m", "allsum", "run", "--emulate", shape, "--hide-network", "--"]
            output = subprocess.check_output(
                [sys.executable, *command, sys.executable, __file__, "rank", "--only", shape],
                env=os.environ | {"ALLSUM_CACHE": cache},
            )
        seconds, found = json.loads(output)
        ratio = allsum.plan(found).rate / allsum.plan(shape).rate
        print(
            f"| `{shape}` | {' | '.join(f'{s:.2f} s' for s in seconds)} | {ratio:.2f} |", flush=True
        )


def rank(shape):
    """Time `init()` three ways, from when all the ranks are there."""
    seconds = []
    with allsum.init(shape) as timer:
        for network in (shape, None, None):
            timer.barrier()
            began = time.monotonic()
            with allsum.init(network) as comm:
                seconds.append(time.monotonic() - began)
                if len(seconds) == 2:
                    found = comm.network.to_dict()
                timer.barrier()
        if timer.rank == 0:
            print(json.dumps([seconds, found]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", choices=["speed", "cost", "rank"])
    parser.add_argument("--only", default="", help="the rows whose name holds this")
    parser.add_argument("--against", default="gloo", help="gloo, or empty for no peer")
    args = parser.parse_args()
    if args.table == "rank":
        return rank(args.only)
    os.environ["ALLSUM_CACHE"] = "off"
    if args.table != "cost":
        speed(args.only, args.against.split())
    if args.table != "speed":
        cost(args.only)


if __name__ == "__main__":
    main()
