"""Solves whose rows are spread over real processes."""

import os
import signal

import numpy as np
import pytest
from runtime import ranks

import allsum
from allsum.linalg import kaczmarz

EDGES = [0, 90, 90, 100, 240]  # Rank 1 has no rows.


def system(columns=40):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((240, columns))
    return a, a @ rng.standard_normal(columns)


def mine(comm, *arrays):
    return [array[EDGES[comm.rank] : EDGES[comm.rank + 1]].copy() for array in arrays]


def solve_many(comm):
    (a, b), (wide, wide_b) = system(), system(300)
    noisy = b + np.random.default_rng(1).standard_normal(240)
    cases = [(a, b, {"method": name}) for name in ("auto", "accelerated", "cgls", "two-level")]
    cases += [(*system(10), {}), (wide, wide_b, {}), (a, noisy, {}), (a, 0 * b, {})]
    answers = []
    for matrix, side, options in cases:
        result = kaczmarz(*mine(comm, matrix, side), rtol=1e-9, comm=comm, **options)
        wanted = np.linalg.lstsq(matrix, side, rcond=None)[0]
        np.testing.assert_allclose(result.x, wanted, atol=1e-6)
        assert result.status == ("least_squares" if side is noisy else "converged")
        assert result.residual_norm == pytest.approx(np.linalg.norm(side - matrix @ result.x), 1e-3)
        answers.append((result.x.tobytes(), result.residual, result.stages))

    x = kaczmarz(*mine(comm, a, b), bounds=(0, None), comm=comm).x
    gradient = a.T @ (b - a @ x)
    assert x.min() == 0
    assert np.abs(gradient[x > 0]).max() < 1e-4 > gradient.max()
    return answers, x.tobytes()


@pytest.mark.parametrize("place", [ranks.SHARED_MEMORY, ranks.RING], ids=["memory", "ring"])
def test_every_rank_gets_the_same_right_answer(place):
    first, *others = ranks.run(solve_many, place)
    assert all(other == first for other in others)


def raise_after(count):
    divisors = iter([1] * count + [0])
    return lambda _: 1 / next(divisors)


def fail_on_rank_two(comm):
    a, b = mine(comm, *system())
    spoilt = a.copy()
    spoilt[3:4, 5] = np.nan
    changes = {
        "A[3, 5] is nan": {"A": spoilt},
        "b has shape": {"b": b[1:]},
        "complex": {"A": a * 1j},
        "columns": {"A": a[:, 1:]},
        "rtol": {"rtol": 1e-3},
        "x0": {"x0": np.ones(40)},
        "bounds": {"bounds": (0, None)},
        "one process": {"method": "greedy"},
    }
    for method in ("auto", "accelerated", "two-level"):
        usual = {"A": a, "b": b, "method": method, "comm": comm, "seed": 0}
        for cause, change in changes.items():
            error = ranks.caught(kaczmarz, **usual | (change if comm.rank == 2 else {}))
            assert isinstance(error, allsum.InputError)
            assert cause in str(error)

        seen = []
        assert kaczmarz(**usual, callback=seen.append).converged
        for good_calls in (0, len(seen) - 1):
            callback = raise_after(good_calls) if comm.rank == 2 else None
            with pytest.raises(ZeroDivisionError if callback else allsum.Error, match="by zero"):
                kaczmarz(**usual, callback=callback)
    return comm.all_reduce(np.ones(1))[0]


def test_what_fails_on_one_rank_is_raised_on_all_and_the_group_goes_on():
    assert ranks.run(fail_on_rank_two, ranks.SHARED_MEMORY) == [4] * 4


def end_rank_two(comm, number):
    callback = (lambda _: os.kill(os.getpid(), number)) if comm.rank == 2 else None
    try:
        kaczmarz(*mine(comm, *system()), callback=callback, comm=comm)
    except allsum.PeerError as error:
        return error.ranks
    except KeyboardInterrupt:
        return "interrupted"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_rank_that_is_interrupted_or_killed_is_named(number):
    results = ranks.run(end_rank_two, ranks.SHARED_MEMORY, number)
    ended = results.pop(2)
    assert ended == "interrupted" if number == signal.SIGINT else isinstance(ended, ranks.Died)
    assert results == [[2]] * 3
