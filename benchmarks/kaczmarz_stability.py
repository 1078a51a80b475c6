"""Maps where lock-free Kaczmarz is stable, by exponent and thread count: tables and a plot.

    python benchmarks/kaczmarz_stability.py [-o kaczmarz-stability.svg] [--seeds 3]

This repeats the study in Coleman's "Adaptive Row Selection Meets Asynchrony in Randomized Kaczmarz"
on a Gaussian system of 2,000 by 500. Up to 96 threads are simulated. Real threads run as far as
this machine has cores.
"""

import argparse
import statistics
from functools import partial

import numpy as np

from allsum.linalg import kaczmarz, simulate_delays
from allsum.report.charts import heat_map
from allsum.report.svg import panels
from allsum.runtime.system import usable_cores

THREADS = (1, 2, 4, 8, 16, 32, 64, 96)
MAX_SWEEPS = 100
RULES = {str(exponent): {"exponent": exponent} for exponent in (0, 1, 2, 4)}
RULES["greedy"] = {"method": "greedy"}
BARE = {"guard": False, "own_rows": False}
WAYS = {
    "snapshot reads, no guard": BARE | {"reads": "snapshot"},
    "live reads, no guard": BARE,
    "live reads, no guard, half steps": BARE | {"relaxation": 0.5},
    "guard": {"own_rows": False},
    "guard and own rows (the default)": {},
}
REAL_WAYS = ("snapshot reads, no guard", "live reads, no guard", "guard and own rows (the default)")


def cell(results):
    """Return the median sweeps, or None unless all converged, and the text to show."""
    failed = [result for result in results if not result.converged]
    if not failed:
        sweeps = statistics.median(result.sweeps for result in results)
        return sweeps, f"{sweeps:.1f}" + "*" * any(result.rollbacks for result in results)
    mark = "D" if any(result.status == "diverged" for result in failed) else f">{MAX_SWEEPS}"
    return None, mark if len(failed) == len(results) else f"{mark} {len(failed)}/{len(results)}"


def study(title, solve, counts, seeds):
    """Print one map as a table, and return it as a figure."""
    print(f"\n{title}\n\n| Threads | {' | '.join(RULES)} | Mean staleness |")
    print("|---" * (len(RULES) + 2) + "|")
    values, texts = [], []
    for count in counts:
        runs = [[solve(count, seed=s, **rule) for s in range(seeds)] for rule in RULES.values()]
        row_values, row_texts = zip(*map(cell, runs), strict=True)
        values.append(row_values)
        texts.append(row_texts)
        staleness = statistics.mean(result.staleness for results in runs for result in results)
        print(f"| {count} | {' | '.join(row_texts)} | {staleness:.2f} |", flush=True)
    labels = {"title": title, "row_label": "threads", "column_label": "exponent"}
    names = [str(count) for count in counts]
    return heat_map(values, names, list(RULES), texts=texts, log=True, span=(2, 30), **labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", default="kaczmarz-stability.svg")
    parser.add_argument("--seeds", type=int, default=3, help="runs in each cell")
    parser.add_argument("--only", choices=("simulated", "real"))
    args = parser.parse_args()
    a = np.random.default_rng(0).standard_normal((2000, 500))
    b = a @ np.random.default_rng(1).standard_normal(500)

    def simulated(count, **options):
        return simulate_delays(a, b, count, maxiter=MAX_SWEEPS, **options)

    def real(count, method="power", **options):
        return kaczmarz(a, b, method=method, threads=count, maxiter=MAX_SWEEPS, **options)

    print("Median sweeps to a residual of 1e-6. D: diverged. *: the guard shortened the step.")
    print(f"The rows' coupling is {simulated(1).coupling:.3f}.")
    cores = len(usable_cores())
    counts = sorted({min(count, cores) for count in THREADS})
    figures = []
    parts = (("simulated", simulated, THREADS, WAYS), ("real", real, counts, REAL_WAYS))
    for kind, solve, threads, ways in parts:
        for way in ways if args.only in (None, kind) else ():
            title = f"{kind.capitalize()}: {way}"
            figures.append(study(title, partial(solve, **WAYS[way]), threads, args.seeds))
    panels(figures, columns=2).save(args.output)
    print(f"\nsaved {args.output}")


if __name__ == "__main__":
    main()
