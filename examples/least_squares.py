"""Fits a linear model to rows that are spread over the ranks.

allsum run -n 4 -- python examples/least_squares.py
"""

import numpy as np

import allsum

FEATURES, ROWS = 50, 2000

with allsum.init() as comm:
    # Only rank 0 knows the true weights at first.
    truth = np.random.default_rng(0).standard_normal(FEATURES) * (comm.rank == 0)
    comm.broadcast(truth, root=0)

    rng = np.random.default_rng([1, comm.rank])
    a = rng.standard_normal((ROWS, FEATURES))
    b = a @ truth + 0.1 * rng.standard_normal(ROWS)

    # The normal equations are sums over rows. The first travels while the second is computed.
    gram = comm.all_reduce(a.T @ a, wait=False)
    moment = comm.all_reduce(a.T @ b)
    weights = np.linalg.solve(gram.result(), moment)

    residuals = comm.gather(np.std(a @ weights - b), root=0)
    if comm.rank == 0:
        print(f"{comm.size * ROWS} rows; residual on each rank: {residuals.round(3)}")
        print(f"largest error in a weight: {np.abs(weights - truth).max():.4f}")
