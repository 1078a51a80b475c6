"""A gradient descent that goes on when a rank is killed. Rank 0 kills itself at step 20.

allsum run -n 4 --keep-going -- python examples/survive.py
"""

import os
import signal

import numpy as np

import allsum

STEPS, FEATURES = 100, 20

with allsum.init() as comm:
    truth = np.random.default_rng(0).standard_normal(FEATURES)
    a = np.random.default_rng([1, comm.rank]).standard_normal((500, FEATURES))
    b = a @ truth

    # One collective is one step. A fault late in a call lets some ranks finish it and not others,
    # so each keeps the step before too, and all resume from the one that everybody completed.
    weights = {0: np.zeros(FEATURES)}
    while (step := comm.completed_calls) < STEPS:
        if step == 20 and comm.job_ranks[comm.rank] == 0 and comm.size > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        now = weights[step]
        try:
            gradient = comm.all_reduce(a.T @ (a @ now - b) / len(b), op="avg")
            weights = {step: now, step + 1: now - 0.2 * gradient}
        except allsum.PeerError as error:
            comm = comm.recover()
            if comm.rank == 0:
                lost, step = error.ranks[0], comm.completed_calls
                print(f"lost rank {lost}; {comm.size} go on from step {step}")

    if comm.rank == 0:
        print(f"largest error in a weight: {np.abs(weights[STEPS] - truth).max():.4f}")
