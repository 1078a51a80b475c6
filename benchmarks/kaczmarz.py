"""Times `allsum.linalg.kaczmarz` against SciPy, and prints Markdown tables.

    python benchmarks/kaczmarz.py [speed] [rules] [ranks] [--matrices FOLDER] [--only NAME...]

Each time is the median of interleaved runs to the same relative residual, set-up included. The
answers are checked. Matrices of the SuiteSparse collection are left out unless FOLDER holds them.
"""

import argparse
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy import io, sparse
from scipy.sparse.linalg import lsmr, lsqr

import allsum
from allsum.linalg import kaczmarz

ROOT = Path(__file__).resolve().parent.parent
THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
FILES = dict.fromkeys(["ash958", "well1033", "illc1033", "lp_e226"], 5)
FILES |= dict.fromkeys(["494_bus", "Franz6_id1959_aug"], 0.7)
RULES = {
    "default": {},
    "shuffle": {"method": "shuffle"},
    "uniform": {"method": "uniform"},
    "norm": {"method": "norm"},
    "power 2": {"method": "power"},
    "power 4": {"method": "power", "exponent": 4},
    "greedy": {"method": "greedy"},
}


def gaussian(rows, columns):
    return np.random.default_rng(0).standard_normal((rows, columns)), None, 1e-6


def scattered(rows, columns):
    rng = np.random.default_rng(0)
    indices = rng.integers(columns, size=10 * rows, dtype=np.int32)
    starts = np.arange(0, 10 * rows + 1, 10, dtype=np.int32)
    a = sparse.csr_array((rng.standard_normal(10 * rows), indices, starts), (rows, columns))
    a.sum_duplicates()
    return a, None, 1e-6


def tomography(size, views):
    example = runpy.run_path(str(ROOT / "examples/tomography.py"))
    return example["projector"](size, views), example["phantom"](size).ravel(), 1e-3


def pairs_in_subsets():
    members = np.zeros((16, 12870))
    members[np.array(list(itertools.combinations(range(16), 8))).T, range(12870)] = 1
    rows = [members[i] * members[j] for i, j in itertools.combinations(range(16), 2)]
    return sparse.csr_array(np.array(rows)), None, 1e-6


def from_file(path):
    return sparse.csr_array(io.mmread(path), dtype=float), None, 1e-6


def problems(folder):
    """Return, by name, how to make each problem and the speed-up that is the target."""
    found = {
        "dense 20000x500": (partial(gaussian, 20000, 500), 4),
        "dense 100000x200": (partial(gaussian, 100000, 200), 7),
        "dense 2000x500": (partial(gaussian, 2000, 500), 0.7),
        "dense 1000x800": (partial(gaussian, 1000, 800), 0.7),
        "dense 500x5000": (partial(gaussian, 500, 5000), 0.7),
        "sparse 200000x5000": (partial(scattered, 200000, 5000), 4),
        "sparse 1000000x200000": (partial(scattered, 1000000, 200000), 0.7),
        "tomography 128": (partial(tomography, 128, 180), 1.5),
        "tomography 32": (partial(tomography, 32, 45), None),
        "bibd_16_8": (pairs_in_subsets, 0.7),
    }
    for name, target in FILES.items():
        if (path := folder / f"{name}.mtx").exists():
            found[name] = (partial(from_file, path), target)
    return found


def systems(args, names=None):
    for name, (make, target) in problems(args.matrices).items():
        wanted = not args.only or any(word in name for word in args.only)
        if wanted and (name in names if names else target):
            a, x, rtol = make()
            x = np.random.default_rng(1).standard_normal(a.shape[1]) if x is None else x
            yield name, a, a @ x, rtol, target


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_head(caption, *cells):
    print(f"\n{caption}\n")
    print_row(*cells)
    print("|---" * len(cells) + "|")


def race(a, b, rtol, threads):
    """Return each solver's median time. They take turns of 0.1 s or one run."""
    options = {"atol": 0, "btol": rtol, "conlim": 0}
    solvers = {
        "lsqr": lambda: lsqr(a, b, iter_lim=10**6, **options)[0],
        "lsmr": lambda: lsmr(a, b, maxiter=10**6, **options)[0],
        "allsum": lambda: kaczmarz(a, b, rtol=rtol, threads=threads).x,
    }
    times = {name: [] for name in solvers}
    for name, solve in 3 * list(solvers.items()):
        # BLAS's idle threads spin for a while, on cores that the next solver needs.
        time.sleep(0.12 * (threads > 1))
        until = time.perf_counter() + 0.1
        while (start := time.perf_counter()) < until:
            x = solve()
            times[name].append(time.perf_counter() - start)
        assert np.linalg.norm(b - a @ x) <= 1.01 * rtol * np.linalg.norm(b), name
    return {name: statistics.median(each) for name, each in times.items()}


def speed(args):
    columns = ("Problem", "`lsqr`", "`lsmr`", "allsum", "Sweeps", "Speed-up", "Target")
    print_head(f"Threads: {args.threads}. Times in ms.", *columns)
    for name, a, b, rtol, target in systems(args):
        times = race(a, b, rtol, args.threads)
        gain = min(times["lsqr"], times["lsmr"]) / times["allsum"]
        stages = kaczmarz(a, b, rtol=rtol, threads=args.threads, seed=0).stages
        print_row(
            name,
            *(f"{seconds * 1e3:.4g}" for seconds in times.values()),
            ", ".join(f"{method} {round(sweeps, 2):g}" for method, sweeps in stages),
            f"{gain:.1f}",
            f"{target}, {'met' if gain >= target else 'missed'}",
        )


def rules(args):
    print_head("Thousands of steps / ms; medians of 5 seeds.", "Problem", "Threads", *RULES)
    for name, a, b, rtol, _ in systems(args, ["dense 2000x500", "tomography 32", "ash958"]):
        cells = []
        for options in RULES.values():
            runs = []
            for seed in range(5):
                start = time.perf_counter()
                result = kaczmarz(a, b, rtol=rtol, threads=args.threads, seed=seed, **options)
                runs.append((result.steps / 1e3, (time.perf_counter() - start) * 1e3))
                assert result.converged, (name, options)
            cells.append("{:.3g} / {:.3g}".format(*np.median(runs, axis=0)))
        print_row(name, args.threads, *cells)


def ranks(args):
    methods = ("auto", "accelerated", "cgls", "two-level")
    names = ["dense 2000x500", "tomography 32", "ash958", "well1033"]
    with allsum.init() as comm:
        if comm.rank == 0:
            caption = f"Sweeps / collectives of a solve on {comm.size} ranks."
            print_head(caption, "Problem", *methods, "`lsqr`'s iterations")
        for name, a, b, rtol, _ in systems(args, names):
            mine = slice(*(len(b) * (comm.rank + edge) // comm.size for edge in (0, 1)))
            cells = []
            for method in methods:
                before = comm.completed_calls
                options = {"rtol": rtol, "method": method, "maxiter": 1000, "seed": 0}
                result = kaczmarz(a[mine], b[mine], comm=comm, **options)
                cost = f"{result.sweeps:g} / {comm.completed_calls - before}"
                cells.append(cost if result.converged else f"over {result.sweeps:g}")
            if comm.rank == 0:
                print_row(name, *cells, lsqr(a, b, atol=0, btol=rtol, conlim=0)[2])


def main():
    tables = {"speed": speed, "rules": rules, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables))
    parser.add_argument("--matrices", type=Path, default=ROOT.parent / "shared/data/matrices")
    parser.add_argument("--only", nargs="+", default=[], help="words in the problems' names")
    parser.add_argument("--threads", type=int, help="default: one, and then every core")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.tables) - set(tables):
        parser.error(f"there is no table {unknown.pop()!r}")
    if args.inside:
        return tables[args.tables[0]](args)
    counts = [args.threads] if args.threads else sorted({1, len(os.sched_getaffinity(0))})
    choice = [f"--matrices={args.matrices}", *(["--only", *args.only] if args.only else [])]
    for table in args.tables or tables:
        # BLAS reads its thread count as it loads, so each count gets a process of its own.
        for threads in [1] if table == "ranks" else counts:
            command = [sys.executable, "-u", __file__, table, "--inside", f"--threads={threads}"]
            if table == "ranks":
                command = [sys.executable, "-m", "allsum", "run", "-n", "4", "--", *command]
            variables = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
            subprocess.run(command + choice, env=variables, check=True)


if __name__ == "__main__":
    main()
