"""Plans an all-reduce for a small network, runs it on emulated links, and compares it to a ring."""

import sys

from allsum import Error
from allsum.lab.bench import Settings, bench_launched
from allsum.lab.job import Cluster, Emulation
from allsum.lab.linux import EmulatorUnavailableError
from allsum.network import format_bandwidth, format_duration, format_size, load_network
from allsum.planning import plan

SHAPE = "complete:4@100Mbit/s"
SIZE_BYTES = 8 << 20
BAR_WIDTH = 30


def show(label: str, rate: float, bound: float) -> None:
    bar = "#" * round(BAR_WIDTH * rate / bound)
    print(f"  {label:<12} {rate * 8e-6:6.1f} Mbit/s  {bar:<{BAR_WIDTH}}  {rate / bound:4.0%}")


def run_emulated() -> int:
    """Return the number of wrong elements."""
    network = load_network(SHAPE)
    trees = plan(network, "all-reduce")
    ring = plan(network, "all-reduce", algorithm="ring")
    print(f"Network {SHAPE}: four machines, with a cable between every two.\n")
    print(f"Planned: a ring sums {format_bandwidth(ring.rate)}; the best packing of trees uses")
    print(f"every cable at once and sums {format_bandwidth(trees.rate)}.\n", flush=True)

    cluster = Cluster(len(network.ranks), Emulation(network))
    settings = Settings(sizes=[SIZE_BYTES], against=["ring"], rounds=3)
    rows = {row.library: row for row in bench_launched(cluster, settings)}
    print(f"Measured: all-reduce of {format_size(SIZE_BYTES)} over TCP on emulated links.")
    show("tree bound", trees.tree_bound, trees.tree_bound)
    show("allsum", rows["allsum"].algbw, trees.tree_bound)
    show("plain ring", rows["allsum-ring"].algbw, trees.tree_bound)
    print(f"\nallsum was {rows['allsum-ring'].time / rows['allsum'].time:.1f} times as fast.")
    return sum(row.wrong for row in rows.values())


def run_local() -> int:
    """Return the number of wrong elements."""
    print("Measured instead: all-reduce between 2 ranks on this machine.", flush=True)
    rows = list(bench_launched(Cluster(2), Settings()))
    for row in rows:
        size, time = format_size(row.size), format_duration(row.time)
        print(f"  {size:>8} {time:>10} {row.algbw / 1e6:10.1f} MB/s")
    return sum(row.wrong for row in rows)


def main() -> None:
    try:
        wrong = run_emulated()
    except EmulatorUnavailableError as error:
        print(f"No emulation here: {error}\n")
        wrong = run_local()
    if wrong:
        raise Error(f"{wrong} elements were summed wrongly")
    print("Every sum was checked and was right.")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"allsum: {error}")
