"""2D-HRA's plans against its formulas, and the formulas against their reference figures."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from planning.classical.support import all_reduce, build

from allsum.planning.classical import grid_for
from allsum.planning.task import Task
from benchmarks.sections import hra

# Network, GPUs, grid, seven times in ms, two cuts in %, and two sizes in MB.
TABLE = """\
RDMA 64 1 8 17.01 9.14 8.33 9.14 8.25 10.51 8.33 51.0 8.8 2.72 1.94
RDMA 128 4 4 18.41 10.48 8.99 9.66 8.77 10.76 8.81 52.1 15.9 8.78 6.42
RDMA 256 1 32 21.04 13.07 9.56 9.95 9.04 10.98 9.56 54.5 26.8 14 10.8
RDMA 512 8 8 26.19 18.20 10.33 10.15 9.19 11.18 9.35 64.3 48.6 38.3 28.5
RDMA 1024 8 16 36.44 28.45 11.67 10.37 9.27 11.36 10.23 71.9 64.0 69.3 52.8
RDMA 2048 16 16 56.93 48.94 14.26 10.72 9.32 11.54 9.76 82.9 80.0 162 121
RDMA 4096 16 32 97.90 89.90 19.40 11.38 9.36 11.70 10.67 89.1 88.1 309 234
TCP 64 1 8 69.30 37.80 29.89 37.80 29.49 39.10 29.89 56.9 20.9 4.98 3.32
TCP 128 4 4 76.20 44.45 32.69 39.90 31.59 40.24 31.79 58.3 28.5 14 9.67
TCP 256 1 32 89.25 57.37 35.29 41.10 32.69 41.23 35.29 60.5 38.5 20.8 15.5
TCP 512 8 8 114.97 83.04 38.99 42.00 33.29 42.14 34.09 70.3 58.9 57.9 41
TCP 1024 8 16 166.24 134.27 45.64 43.05 33.64 42.97 37.94 77.2 71.7 102 74.8
TCP 2048 16 16 268.67 236.68 58.57 44.78 33.87 43.74 36.07 86.6 84.8 242 173
TCP 4096 16 32 473.48 441.49 84.23 48.04 34.03 44.48 40.33 91.5 90.9 457 331
"""
RDMA = hra.model("RDMA", 64)


@pytest.mark.parametrize("row", TABLE.splitlines(), ids=lambda row: "-".join(row.split()[:2]))
def test_the_reference_table(row):
    network, gpus, *_ = row.split()
    assert re.split("[ /x]+", " ".join(hra.formula_row(network, int(gpus)))) == row.split()


def test_the_caveats_have_the_reference_figures():
    text = " ".join(" ".join(hra.caveats()).split())
    for figures in ("43% to 54%", "-14% to +7%", "67.2% (RDMA) or 58.6% (TCP)", "14 of 14"):
        assert figures in text


@pytest.mark.parametrize(
    ("servers", "small", "large"),
    [
        (7, (2, 2), (1, 7)),
        (13, (3, 3), (1, 13)),
        (61, (6, 6), (1, 61)),
        (127, (8, 8), (1, 127)),
        (509, (16, 16), (16, 16)),
    ],
)
def test_the_grid_for_a_prime(servers, small, large):
    grids = [replace(RDMA, servers=servers, size_bytes=size).hra_grid() for size in (1e5, 1e8)]
    assert grids == [small, large]


def time_of_messages(plan, model, halves):
    """Add up the stages. Each takes as long as the busiest pair of ranks or servers in it."""
    server = plan.graph.vertices
    core = {server[root] for root in plan.forest.roots}
    shares = plan.forest.rates / plan.nominal_rate
    assert shares == pytest.approx(shares[0])
    messages, sizes = defaultdict(set), defaultdict(float)
    for phase, runs in plan.forest.phases.items():
        for _, route, step, first, stop in np.array(runs).T.tolist():
            source, *_, target = plan.routes[route]
            pair, half = (server[source], server[target]), first * halves // len(shares)
            if pair[0] == pair[1]:
                key = (phase, "inside"), source, 0
            elif not core >= set(pair):
                key = (phase, "fold"), pair, 0
            else:
                key = (phase, "last" if step < 0 else "first"), pair, half
            ends = plan.forest.roots[first:stop].tolist()
            by_server = key[0][1] != "inside"
            messages[key] |= {step} if step >= 0 else {server[r] if by_server else r for r in ends}
            sizes[key] += (stop - first) * shares[0] * model.size_bytes
    stages = defaultdict(float)
    for key, size in sizes.items():
        stage, kind = key[0], key[0][1]
        ports = model.ports / (1 if kind == "fold" else halves)
        inner = model.inner_alpha, model.inner_beta
        alpha, beta = inner if kind == "inside" else (model.alpha, model.beta / ports)
        stages[stage] = max(stages[stage], len(messages[key]) * alpha + size * beta)
    return sum(stages.values())


@pytest.mark.parametrize("size", [10**3, 10**8])
@pytest.mark.parametrize("ports", [1, 2])
@pytest.mark.parametrize("gpus", [1, 2, 3])
def test_plans_give_exact_sums_in_the_time_of_the_formula(gpus, ports, size):
    for servers in range(1, 41):
        model = replace(RDMA, servers=servers, gpus=gpus, ports=ports, size_bytes=size)
        rows, columns = model.hra_grid()
        plan = build("2d-hra", f"servers:{servers}x{gpus}@12.5GB/s,ports={ports}", size_bytes=size)
        if servers > 1:
            assert grid_for("2d-hra", Task.of(plan.network, "all-reduce", 0), size) == (
                rows,
                columns,
            )
        inputs, outputs = all_reduce(plan, [1, 37, 2 * gpus * rows * columns])
        assert (outputs == inputs.sum(axis=0)).all()
        seconds = time_of_messages(plan, model, halves=ports if rows > 1 else 1)
        assert seconds == pytest.approx(model.hra(rows, columns), rel=1e-9)
