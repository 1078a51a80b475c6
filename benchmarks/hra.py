"""2D-HRA against the other classical all-reduces and our tree packing. All of it is modelled.

    python benchmarks/hra.py [--gpus N...] [--formulas-only]

Prints Markdown. After Jiang, Gu, Lu and Yu, "2D-HRA: Two-Dimensional Hierarchical Ring-Based
All-Reduce Algorithm in Large-Scale Distributed Machine Learning" (2020).
"""

import argparse
import textwrap
from dataclasses import replace

from allsum.planning.classical.formulas import Model

SIZE_BYTES = 10**8
GPUS = [64, 128, 256, 512, 1024, 2048, 4096]
GPUS_A_SERVER = 8
PAPER_CUT = 0.769
# Seconds for a message, and bytes per second: between servers on each of two ports, and inside.
NETWORKS = {"RDMA": (10e-6, 12.5e9), "TCP": (50e-6, 3.125e9)}
INSIDE = (2e-6, 150e9)
SIMULATED = ["ring", "hierarchical-ring", "2d-torus", "halving-doubling", "double-binary-tree"]


def model(network, gpus):
    alpha, speed = NETWORKS[network]
    servers = gpus // GPUS_A_SERVER
    return Model(servers, GPUS_A_SERVER, SIZE_BYTES, alpha, 1 / speed, 2, INSIDE[0], 1 / INSIDE[1])


def hra(m):
    return m.hra(*m.hra_grid())


def cut(m, ring_ports):
    return 1 - hra(m) / replace(m, ports=ring_ports).ring()


def overlapped_cut(m):
    """Return the cut against a two-port ring that pays alpha only between servers."""
    delay = 2 * m.servers * m.alpha + 2 * (m.ranks - m.servers) * m.inner_alpha
    return 1 - hra(m) / (delay + 2 * m.wire * (1 - 1 / m.ranks))


def largest_size(m, ring_ports):
    """Return the largest buffer for which the cut is still the paper's."""
    low, high = 1.0, 1e12
    while high > low * (1 + 1e-6):
        middle = (low * high) ** 0.5
        reached = cut(replace(m, size_bytes=middle), ring_ports) >= PAPER_CUT
        low, high = (middle, high) if reached else (low, middle)
    return low


def formula_row(network, gpus):
    m = model(network, gpus)
    times = [
        replace(m, ports=1).ring(),
        m.ring(),
        m.hierarchical_ring(),
        m.torus(*m.torus_grid()),
        m.halving_doubling(),
        m.double_binary_tree(),
        hra(m),
    ]
    return [
        network,
        str(gpus),
        "{}x{}".format(*m.hra_grid()),
        *(f"{1e3 * seconds:.2f}" for seconds in times),
        " / ".join(f"{100 * cut(m, ports):.1f}" for ports in (1, 2)),
        " / ".join(f"{largest_size(m, ports) / 1e6:.3g}" for ports in (1, 2)),
    ]


def simulated_row(network, gpus):
    from allsum.planning.analysis.compare import Contenders

    alpha, speed = NETWORKS[network]
    # A message crosses two links, to its switch and from it.
    shape = (
        f"servers:{gpus // GPUS_A_SERVER}x{GPUS_A_SERVER}@{speed:.0f}B/s,ports=2,"
        f"latency={alpha / 2 * 1e6:g}us,inner={INSIDE[1]:.0f}B/s,"
        f"inner-latency={INSIDE[0] / 2 * 1e6:g}us"
    )
    results = Contenders(shape).results(SIZE_BYTES)
    times = [results[name].time for name in (*SIMULATED, "2d-hra", "trees")]
    return [
        network,
        str(gpus),
        *(f"{1e3 * seconds:.2f}" for seconds in times),
        f"{1e3 * SIZE_BYTES / results['trees'].rate:.2f}",
    ]


def table(headings, rows):
    print("| " + " | ".join(headings) + " |")
    print("|---" * len(headings) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()


def say(text, indent=""):
    print(textwrap.fill(" ".join(text.split()), 100, subsequent_indent=indent))


def caveats():
    models = [model(network, gpus) for network in NETWORKS for gpus in GPUS]
    huge = [replace(m, size_bytes=1e18) for m in models]
    one, two = ([cut(m, ports) for m in huge] for ports in (1, 2))
    overlapped = (f"{overlapped_cut(model(n, GPUS[-1])):.1%} ({n})" for n in NETWORKS)
    wins = sum(m.halving_doubling() <= hra(m) for m in models)
    return [
        """Only the paper's abstract was at hand. The algorithm's steps, the formulas and the
        parameters are a reconstruction, and the paper's own figure is an "up to" from
        simulation.""",
        f"""The cut is almost all latency. As the buffer grows it tends to {min(one):.0%} to
        {max(one):.0%} against ring1, which is the second port, and to {min(two):+.0%} to
        {max(two):+.0%} against ring2.""",
        f"""The ring's formula charges alpha on all 2(P-1) steps. If alpha is only a delay that
        overlaps with sending, the cut against ring2 at {GPUS[-1]} GPUs is
        {" or ".join(overlapped)}.""",
        f"""Halving-doubling is as fast as 2D-HRA or faster in {wins} of {len(models)} rows.
        2D-HRA's merits are that it needs only fixed ring neighbours, and takes any number of
        servers.""",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", type=int, nargs="+", choices=GPUS, default=GPUS)
    parser.add_argument("--formulas-only", action="store_true", help="plan and simulate nothing")
    args = parser.parse_args()
    cases = [(network, gpus) for network in NETWORKS for gpus in args.gpus]

    print("## Modelled by formula, not measured\n")
    say(f"""Milliseconds for 100 MB on servers of 8 GPUs and two ports. ring1 uses one port and
        ring2 both. The cut is 1 - T(2D-HRA) / T(ring); M* is the largest buffer, in MB, for which
        it is {PAPER_CUT:.1%} or more. Both are given against ring1 / ring2.""")
    print()
    names = ["hier.", "torus", "halv.-d.", "tree", "2D-HRA"]
    headings = ["net", "GPUs", "grid", "ring1", "ring2", *names, "cut %", "M*"]
    table(headings, (formula_row(*case) for case in cases))
    for network in NETWORKS:
        for ports in (1, 2):
            gpus = next(g for g in GPUS if cut(model(network, g), ports) >= PAPER_CUT)
            reached = cut(model(network, gpus), ports)
            print(
                f"- {network}, against ring{ports}: the paper's {PAPER_CUT:.1%} is reached from "
                f"{gpus} GPUs ({reached:.1%})."
            )
    print("\n## Caveats\n")
    for caveat in caveats():
        say("- " + caveat, indent="  ")
    if args.formulas_only:
        return
    print("\n## Modelled by the simulator, not measured\n")
    say("""Milliseconds for real plans on the same systems. Here alpha is a delay on the links, and
        each frame also pays what it costs allsum's executor, so compare within this table. The
        last column is the packing's time at its rate alone.""")
    print()
    headings = ["net", "GPUs", "ring2", *names, "tree packing", "at its rate"]
    table(headings, (simulated_row(*case) for case in cases))


if __name__ == "__main__":
    main()
