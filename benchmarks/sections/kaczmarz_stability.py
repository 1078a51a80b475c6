"""Where lock-free Kaczmarz is stable, by exponent and thread count."""

import statistics
from functools import partial

import numpy as np

from allsum.linalg import kaczmarz, simulate_delays
from allsum.report.svg import Figure, panels
from allsum.runtime.system import usable_cores
from benchmarks.charts import heat_map
from benchmarks.harness.tables import Output, RunOptions, span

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


def study(title, solve, counts, seeds) -> tuple[Figure, list[float]]:
    """Return one map, and the mean staleness for each count of threads."""
    values, texts, staleness = [], [], []
    for count in counts:
        runs = [[solve(count, seed=s, **rule) for s in range(seeds)] for rule in RULES.values()]
        row_values, row_texts = zip(*map(cell, runs), strict=True)
        values.append(row_values)
        texts.append(row_texts)
        staleness.append(statistics.mean(one.staleness for results in runs for one in results))
    labels = {"title": title, "row_label": "threads", "column_label": "exponent"}
    names = [str(count) for count in counts]
    figure = heat_map(values, names, list(RULES), texts=texts, log=True, span=(2, 30), **labels)
    return figure, staleness


def stability(options: RunOptions) -> Output:
    """Kaczmarz stability

    This repeats the study in Coleman's "Adaptive Row Selection Meets Asynchrony in Randomized
    Kaczmarz", from a summary of it, on a Gaussian system of 2,000 by 500. Each cell is the median
    sweeps to a residual of 1e-6, over 3 seeds. D means that all runs diverged, or the share given,
    and a star that the guard shortened the step. Up to 96 threads are simulated by
    `simulate_delays`, and real threads run as far as the machine has cores.

    In the simulation the paper's cliff appears: the largest stable exponent falls as threads are
    added, and at 96 an exponent of 2 fails. Live reads put the cliff off, but do not remove it.
    Half steps rescue exponent 2, but not 4 or `greedy`, though in the paper they repaired every
    failure. With the guard every run converges, and with own rows as well it never has to act.
    """
    rows, columns = (200, 50) if options.quick else (2000, 500)
    a = np.random.default_rng(0).standard_normal((rows, columns))
    b = a @ np.random.default_rng(1).standard_normal(columns)
    simulated = partial(simulate_delays, a, b, maxiter=MAX_SWEEPS)

    def real(count, method="power", **others):
        return kaczmarz(a, b, method=method, threads=count, maxiter=MAX_SWEEPS, **others)

    seeds, counts = options.rounds(3), sorted({min(n, len(usable_cores())) for n in THREADS})
    maps = [study(f"Simulated: {w}", partial(simulated, **WAYS[w]), THREADS, seeds) for w in WAYS]
    real_maps = [study(f"Real: {w}", partial(real, **WAYS[w]), counts, seeds) for w in REAL_WAYS]
    staleness = span(f"{by_count[-1]:.1f}" for _, by_count in real_maps)
    yield f"The rows' coupling is {simulated(1).coupling:.3f}."
    yield f"The mean staleness of {counts[-1]} real threads is {staleness} steps."
    sheet = panels([figure for figure, _ in maps + real_maps], columns=2)
    sheet.root.set("aria-label", "Sweeps to converge, by thread count and exponent")
    yield sheet
