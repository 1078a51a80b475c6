"""Damping, several right-hand sides, operators and complex systems, alone and combined."""

import itertools
import tracemalloc

import numpy as np
import psutil
import pytest
from linalg.systems import conditioned, distance, gaussian, normal, ridge, scattered, shared
from runtime import ranks
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, lsqr, spsolve

import allsum
from allsum.linalg import kaczmarz
from allsum.linalg.settings import METHODS
from allsum.runtime.system import usable_cores

FORMS = (np.asarray, sparse.csr_array, aslinearoperator)
SWITCHES = list(itertools.product([False, True], repeat=4))


def family(seed, complex_a, complex_b, damped, several):
    """Return A, b, x0 and damp. Every other column of b has noise."""
    rng = np.random.default_rng(seed)
    rows, columns = (int(2 ** rng.uniform(0, top)) for top in (7, 5))
    rank = rng.integers(1, min(rows, columns) + 1) if seed % 5 == 0 else min(rows, columns)
    a = conditioned(rows, columns, rank, 10 ** rng.uniform(0, 2), rng)
    if complex_a:
        a = a @ np.linalg.qr(normal(rng, (columns, columns), True))[0]
    count = rng.integers(2, 11) if several else 1
    b = a @ normal(rng, (columns, count), complex_b)
    b += (np.arange(count) + seed) % 2 * 0.1 * normal(rng, b.shape, complex_b)
    b *= 10.0 ** rng.integers(-5, 5, count)
    x0 = abs(b).max(0) * normal(rng, (columns, count), complex_b) * (seed % 4 > 1)
    return a, b, x0, damped * 10 ** rng.uniform(-3, 1)


def check_columns(result, a, b, wanted, tolerance, note=None):
    columns = result.columns or [result]
    assert result.success, note
    assert len(columns) == b.shape[1]
    for each, x, side, best in zip(columns, np.atleast_2d(result.x.T), b.T, wanted.T, strict=True):
        residual = np.linalg.norm(side - a @ x) / np.linalg.norm(side)
        assert each.residual == pytest.approx(residual, abs=1e-12), note
        assert each.converged == (residual <= tolerance), note
        assert distance(x, best) < 1e4 * tolerance, note
    assert result.residual == max(each.residual for each in columns)


@pytest.mark.parametrize(
    "switches", SWITCHES, ids=lambda each: "".join(map("01".__getitem__, each))
)
def test_every_combination_against_the_svd(switches):
    for seed in range(12):
        a, b, x0, damp = family(seed, *switches)
        method = "accelerated" if seed % 12 in (3, 4, 9) else "auto"
        result = kaczmarz(FORMS[seed % 3](a), b, x0, damp=damp, rtol=1e-9, method=method, seed=seed)
        assert result.x.dtype == (complex if any(switches[:2]) else float)
        check_columns(result, a, b, ridge(a, b, damp, x0), 1e-9, seed)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_damping_complex_numbers_and_columns(method):
    for seed, (complex_a, complex_b, damped, several) in enumerate(SWITCHES):
        rng = np.random.default_rng(seed)
        a = normal(rng, (30, 7), complex_a)
        b = a @ normal(rng, (7, 1 + 2 * several), complex_b)
        b += damped * normal(rng, b.shape, False)
        x0, seen = normal(rng, (7, 1), False), []
        options = {"damp": 3.0 * damped, "method": method, "rtol": 1e-9, "seed": seed}
        for form in FORMS[:2]:
            result = kaczmarz(form(a), b, x0, callback=seen.append, **options)
            check_columns(result, a, b, ridge(a, b, 3.0 * damped, x0), 1e-9, seed)
            np.testing.assert_allclose(seen[-1], result.x, rtol=1e-12)


@pytest.mark.parametrize("method", ["auto", "shuffle"])
def test_damp_means_what_it_does_in_lsqr(method):
    a, b, x = gaussian(20, 30)
    for x0 in None, x + 1:
        wanted, _, _, r1norm, *_ = lsqr(a, b, 2.0, atol=1e-14, btol=1e-14, x0=x0)
        result = kaczmarz(a, b, x0, damp=2, rtol=1e-9, method=method)
        assert result.status == "least_squares"
        assert distance(result.x, wanted) < 1e-7
        assert result.residual_norm == pytest.approx(r1norm)
    assert distance(kaczmarz(a, 0 * b, x, damp=2, method=method).x, ridge(a, 0 * b, 2, x)) < 1e-5


def test_damping_under_the_tolerance_still_counts():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        a, b = conditioned(40, 6, 6, 1e7, rng), rng.standard_normal(40)
        assert distance(kaczmarz(a, b, damp=1e-7).x, ridge(a, b, 1e-7)) < 1e-2, seed


def test_damping_within_bounds():
    for seed in range(24):
        a, b, x0, damp = family(seed, False, False, True, seed % 2)
        b, x0 = b / abs(b).max(0), x0 / abs(b).max(0)  # x0 may lie outside the bounds.
        result = kaczmarz(FORMS[seed % 3](a), b, x0, damp=damp, bounds=(0, 0.5), rtol=1e-9)
        stacked = np.r_[a, damp * np.eye(a.shape[1])]
        assert result.success, seed
        for x, side in zip(np.atleast_2d(result.x.T), np.r_[b, damp * x0].T, strict=True):
            best = optimize.lsq_linear(stacked, side, (0, 0.5), method="bvls", tol=1e-14).x
            np.testing.assert_allclose(x, best, atol=1e-5, err_msg=str(seed))


LARGE = {
    "dense": lambda a: a.toarray(),
    "float32": lambda a: a.toarray().astype(np.float32),
    "by columns": lambda a: a.toarray("F"),
    "repeated indices": lambda a: a,
    "complex": lambda a: (a + 1j * a[::-1]).toarray().astype(np.complex64),
    "sparse complex": lambda a: a * (1 - 2j),
}


@pytest.mark.parametrize("form", LARGE)
@pytest.mark.parametrize("method", ["auto", "accelerated", "cgls", "shuffle"])
def test_columns_that_share_their_passes_are_solved_as_they_are_alone(form, method):
    a = LARGE[form](scattered(1003, 37, per_row=35)[0])
    rng = np.random.default_rng(1)
    b = a @ normal(rng, (37, 11), "complex" in form)
    b[:, 1], b[:, 9] = 0, b[:, 9] + rng.standard_normal(1003)
    options = {"method": method, "maxiter": 60, "threads": 1, "seed": 0}
    result = kaczmarz(a, b, callback=len, **options)  # With a callback, even a small A is shared.
    assert result.status == ("max_sweeps" if method == "shuffle" else "least_squares")
    for together, side in zip(result.columns, b.T, strict=True):
        alone = kaczmarz(a, side, **options)
        assert (together.status, together.stages) == (alone.status, alone.stages)
        np.testing.assert_allclose(together.x, alone.x, atol=1e-9)


@pytest.mark.parametrize(("shape", "count"), [((1501, 403), 3), ((1100, 120), 17), ((40, 9), 5)])
def test_threads_share_products_blocks_or_columns(shape, count):
    a = gaussian(*shape)[0]
    x = np.random.default_rng(1).standard_normal((shape[1], count))
    result = kaczmarz(a, sparse.csr_array(a @ x), method="cgls", threads=2)
    assert distance(result.x, x) < 1e-5
    assert result.threads == min(2, len(usable_cores()))


@pytest.mark.parametrize("hook", ["callback", "progress"])
@pytest.mark.parametrize("shape", [(1100, 120), (30, 12)])
def test_an_exception_ends_every_column(hook, shape):
    threads, endless = psutil.Process().num_threads(), {"method": "shuffle", "maxiter": 1e15}
    b = np.random.default_rng(1).standard_normal((shape[0], 3))
    with pytest.raises(ZeroDivisionError):
        kaczmarz(gaussian(*shape)[0], b, **endless, **{hook: lambda *_: 1 / 0})
    assert psutil.Process().num_threads() <= threads


def test_an_operator_gets_blocks_only_if_it_has_matmat():
    kernel, dimensions = np.array([1.0, 3, 1]), set()
    matrix = np.array([np.convolve(unit, kernel, "same") for unit in np.eye(50)])
    b = np.random.default_rng(0).standard_normal((50, 3))

    def blur(x):
        dimensions.add(x.ndim)
        blurred = np.convolve(x, kernel, "same") if x.ndim == 1 else matrix @ x
        x[:] = 0  # The solve must not rely on what it passed.
        return blurred

    plain = LinearOperator((50, 50), blur, blur, dtype=float)
    for operator, seen in (
        (plain, {1}),
        (plain @ aslinearoperator(np.eye(50)), {1}),
        (LinearOperator((50, 50), blur, blur, blur, float, blur), {1, 2}),
    ):
        assert distance(kaczmarz(operator, b).x, np.linalg.solve(matrix, b)) < 1e-5
        assert dimensions == seen


def test_an_operator_with_columns_of_unlike_sizes():
    a, b, _ = gaussian(500, 12)
    a *= np.geomspace(1e-3, 1e6, 12)
    b += np.random.default_rng(1).standard_normal(500)
    np.testing.assert_allclose(kaczmarz(aslinearoperator(a), b).x, ridge(a, b, 0), rtol=1e-4)


def test_damping_with_columns_of_unlike_sizes_does_not_diverge():
    """Some of these reach the rounding errors in the gradient before they may stop."""
    for seed in range(0, 2000, 8):
        rng = np.random.default_rng(seed)
        a = rng.standard_normal((20, 20)) * 10 ** rng.uniform(-4, 4, 20)
        b, damp = a @ rng.standard_normal(20), 1e-5 * np.linalg.norm(a, 2)
        result = kaczmarz(a, b, damp=damp, seed=0)
        assert result.success, seed
        assert result.converged or distance(result.x, ridge(a, b, damp)) < 1e-4, seed


@pytest.mark.parametrize("method", ["auto", "shuffle"])
@pytest.mark.parametrize(("damp", "status"), [(3, "least_squares"), (1e-9, "converged")])
def test_with_damp_and_no_b_the_residual_is_relative_to_the_start(method, damp, status):
    a, b, x0 = gaussian(30, 5)
    result = kaczmarz(a, 0 * b, x0, damp=damp, method=method, seed=0)
    assert result.status == status
    assert result.residual == pytest.approx(np.linalg.norm(a @ result.x) / np.linalg.norm(b), 1e-3)


@pytest.mark.parametrize("method", ["auto", "cgls", "shuffle", "power"])
@pytest.mark.parametrize("phase", [1, 1j])
def test_a_part_of_b_that_is_zero_keeps_that_part_of_the_start(method, phase):
    a, b, _ = gaussian(5, 12)
    x0 = 1000 * normal(np.random.default_rng(1), (12,), True)
    result = kaczmarz(a, phase * b, x0, rtol=1e-9, method=method, seed=0)
    assert result.converged
    assert distance(result.x, ridge(a, phase * b, 0, x0)) < 1e-8


def test_a_column_of_b_that_is_out_of_range_is_named():
    a, b, _ = gaussian(20, 3)
    with pytest.raises(allsum.InputError, match=r"b\[:, 1\]"):
        kaczmarz(a, np.c_[b, 1e-60 * b])


def test_a_real_complex_matrix():
    a = shared("young1c")
    b = a @ normal(np.random.default_rng(0), 841, True)
    for form in (a, a.tocsc(), aslinearoperator(a)):
        assert distance(kaczmarz(form, b, rtol=1e-10).x, spsolve(a.tocsc(), b)) < 1e-7


def test_a_complex_matrix_is_not_copied_and_a_real_one_not_made_complex():
    rng = np.random.default_rng(0)
    for a in normal(rng, (600, 200), True), normal(rng, (600, 200), False):
        b = a @ normal(rng, 200, True)
        tracemalloc.start()
        assert kaczmarz(a, b).converged
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < a.nbytes / 10


def test_rounding_errors_in_an_imaginary_part_need_no_solution():
    a, b, x = gaussian(200, 10)
    result = kaczmarz(a, b + 1e-17j * b[::-1], method="shuffle")
    assert (result.converged, result.sweeps < 10, distance(result.x, x) < 1e-5) == (True,) * 3


def solve_on_ranks(comm):
    answers = []
    for seed, switches in enumerate(SWITCHES[1::2]):  # All have several columns.
        a, b, x0, damp = family(seed, *switches)
        mine = np.arange(len(a)) % 3 == comm.rank  # Rank 3 has no rows.
        options = {"damp": damp, "rtol": 1e-9, "comm": comm}
        callback = [].append if comm.rank == 1 else None
        result = kaczmarz(FORMS[seed % 3](a[mine]), b[mine], x0, callback=callback, **options)
        check_columns(result, a, b, ridge(a, b, damp, x0), 1e-9, seed)
        answers.append(result.x.tobytes())

    a, b, _ = gaussian(24, 5)
    mine, b = slice(comm.rank, None, comm.size), np.c_[b, b[::-1]]
    result = kaczmarz(a[mine], b[mine, 1], damp=9, rtol=1e-5, method="two-level", comm=comm)
    assert result.status == "least_squares"
    assert distance(result.x, ridge(a, b[:, 1], 9)) < 1e-3

    divisors = iter([1] * 4 + [comm.rank != 2] * 99)
    failing = LinearOperator((6, 5), lambda x: a[mine] @ x * (1 / next(divisors)), a[mine].T.dot)
    with pytest.raises(ZeroDivisionError if comm.rank == 2 else allsum.Error, match="by zero"):
        kaczmarz(failing, b[mine], comm=comm)
    for cause, change in {"damp": {"damp": 1}, "b's columns": {"b": b[mine, 0]}}.items():
        with pytest.raises(allsum.InputError, match=cause):
            kaczmarz(**{"A": a[mine], "b": b[mine], "comm": comm} | (change if comm.rank else {}))
    return answers


def test_across_ranks():
    first, *others = ranks.run(solve_on_ranks, ranks.SHARED_MEMORY)
    assert all(other == first for other in others)


@pytest.mark.parametrize("noise", [0, 1e-3, 1])
@pytest.mark.parametrize("shape", [(200, 40), (40, 200)])
def test_an_operator_that_computes_in_float32_gets_the_least_norm_solution(shape, noise):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        a = conditioned(*shape, 20, 10, rng)
        b = a @ rng.standard_normal(shape[1]) + noise * rng.standard_normal(shape[0])
        forth, back = (lambda x, m=m: m.astype("f") @ x.astype("f") for m in (a, a.T))
        x = kaczmarz(LinearOperator(shape, forth, back, dtype="f"), b).x
        assert distance(x, np.linalg.lstsq(a, b, rcond=1e-9)[0]) < 1e-3
