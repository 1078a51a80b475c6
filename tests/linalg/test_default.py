"""The default method, against NumPy and SciPy."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from linalg.systems import conditioned, distance, gaussian, scattered, shared
from scipy import optimize, sparse

from allsum.linalg import kaczmarz


def residual_of(a, b, x):
    return np.linalg.norm(b - a @ x) / np.linalg.norm(b)


@pytest.mark.parametrize("method", ["auto", "accelerated", "cgls"])
def test_random_systems_get_the_least_norm_least_squares_solution(method):
    for seed in range(120):
        rng = np.random.default_rng(seed)
        rows, columns = (int(2 ** rng.uniform(0, top)) for top in (8, 6))
        rank = rng.integers(1, min(rows, columns) + 1) if seed % 3 == 0 else min(rows, columns)
        a = conditioned(rows, columns, rank, 10 ** rng.uniform(0, 2), rng)
        a *= 10 ** rng.uniform(-1, 1, (rows, 1)) * 10.0 ** rng.integers(-20, 20)
        b = a @ rng.standard_normal(columns)
        b += (seed % 4 == 0) * np.linalg.norm(b) * rng.standard_normal(rows) / rows
        form = sparse.csr_array(a) if seed % 2 else a
        result = kaczmarz(form, b, rtol=1e-9, method=method, seed=seed)
        wanted = np.linalg.lstsq(a, b, rcond=1e-12)[0]
        assert result.success, seed
        assert result.converged == (residual_of(a, b, wanted) < 1e-9), seed
        assert result.residual == pytest.approx(residual_of(a, b, result.x), abs=1e-13), seed
        assert distance(result.x, wanted) < 1e-4, seed


@pytest.mark.parametrize(
    ("name", "most_sweeps"),
    [
        ("ash958", 15),
        ("well1033", 120),
        ("illc1033", 2600),
        ("lp_e226", 800),
        ("494_bus", 6500),
        ("Franz6_id1959_aug", 6),
        ("Ragusa16", 80),
    ],
)
def test_real_matrices(name, most_sweeps):
    a = shared(name)
    b = a @ np.random.default_rng(1).standard_normal(a.shape[1])
    result = kaczmarz(a, b, seed=0)
    assert result.converged
    assert residual_of(a, b, result.x) <= 1e-6
    assert result.sweeps <= most_sweeps


def test_a_real_least_squares_problem():
    a, b = shared("well1033"), shared("well1033_rhs1")
    result = kaczmarz(a, b, seed=0)
    assert (result.status, result.converged, result.method) == ("least_squares", False, "cgls")
    assert result.residual_norm == pytest.approx(0.752158, abs=1e-6)
    assert distance(result.x, np.linalg.lstsq(a.toarray(), b[:, 0], rcond=None)[0]) < 1e-6


def test_the_method_suits_the_shape():
    tall = kaczmarz(*gaussian(20000, 20)[:2], seed=0)
    assert tall.stages == (("shuffle", tall.sweeps),)
    assert tall.sweeps < 0.1
    assert kaczmarz(*gaussian(30, 600)[:2], seed=0).method == "cgls"
    assert kaczmarz(*gaussian(100, 90)[:2], seed=0).method == "accelerated"


def test_an_error_in_one_unvisited_row_is_not_missed():
    a, b, _ = gaussian(20000, 20)
    b[12345] += 1
    result = kaczmarz(a, b, seed=0)
    assert result.status == "least_squares"
    assert distance(result.x, np.linalg.lstsq(a, b, rcond=None)[0]) < 1e-6


def test_regression_on_unscaled_features():
    a, b, _ = gaussian(2000, 12)
    a *= np.geomspace(1e-2, 1e5, 12)
    b += np.random.default_rng(1).standard_normal(2000)
    assert distance(kaczmarz(a, b, seed=0).x, np.linalg.lstsq(a, b, rcond=None)[0]) < 1e-5


def test_a_very_short_row_with_noise_does_no_harm():
    a, b, _ = gaussian(60, 30)
    a[:, 29] = a[:, 0]
    a[7] *= 1e-18
    assert distance(kaczmarz(a, b, seed=0).x, np.linalg.lstsq(a, b, rcond=1e-12)[0]) < 1e-6


@pytest.mark.parametrize("method", ["auto", "cgls", "shuffle", "norm", "power", "greedy"])
def test_empty_rows_and_zeros(method):
    a, _, x = gaussian(40, 8)
    a[::3] = 0
    for form in (a, sparse.csr_array(a)):
        assert distance(kaczmarz(form, a @ x, method=method, seed=0).x, x) < 1e-5
        zero = kaczmarz(form, np.zeros(40), x0=x, method=method)
        assert (zero.converged, zero.residual, zero.sweeps, zero.x.any()) == (True, 0, 0, False)
        assert not kaczmarz(0 * form, np.ones(40), method=method, maxiter=5).converged


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (3, 3), (30, 2)])
def test_a_matrix_with_nothing_in_it(shape):
    for a in (np.zeros(shape), sparse.csr_array(shape)):
        result = kaczmarz(a, np.ones(shape[0]))
        assert result.status == ("least_squares" if shape[0] else "converged")
        assert result.x.tolist() == [0] * shape[1]


FORMS = {
    **{name: getattr(sparse, f"{name}_array") for name in ["csr", "csc", "coo", "dok", "lil"]},
    "dia": sparse.dia_matrix,
    "bsr": lambda a: sparse.bsr_matrix(a, blocksize=(2, 3)),
    "dense": np.asarray,
    "columns": np.asfortranarray,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "spaced": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "lists": np.ndarray.tolist,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_every_form_and_type(form):
    rng = np.random.default_rng(0)
    a, x = rng.integers(0, 2, (170, 21)), rng.standard_normal(21)
    for dtype in (np.float64, np.float32, np.int64, np.uint8, np.bool_):
        for method in ("auto", "cgls", "uniform", "power"):
            result = kaczmarz(FORMS[form](a.astype(dtype)), a @ x, rtol=1e-10, method=method)
            assert result.x.dtype == np.float64
            assert distance(result.x, x) < 1e-8


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_repeated_indices_add_up_and_the_matrix_is_left_alone(index):
    a, b, x = scattered(200, 4, per_row=30)
    a.data, a.indices, a.indptr = abs(a.data), a.indices.astype(index), a.indptr.astype(index)
    b, before = a @ x, a.copy()
    for method in ("shuffle", "uniform", "power"):
        assert distance(kaczmarz(a, b, method=method, seed=0).x, x) < 1e-4
    assert (a.indices.tolist(), a.data.tolist()) == (before.indices.tolist(), before.data.tolist())


@pytest.mark.parametrize(("dtype", "order"), [(np.float64, "C"), (np.float32, "F")])
def test_a_mapped_file_is_not_copied(tmp_path, dtype, order):
    a, _, x = gaussian(1500, 300)
    np.save(tmp_path / "a.npy", a.astype(dtype, order=order))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    b = mapped @ x
    tracemalloc.start()
    result = kaczmarz(mapped, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 10
    assert distance(result.x, x) < 1e-5


def test_threads_share_large_products():
    for a, b, x in (gaussian(1501, 403), scattered(30001, 300, per_row=20)):
        result = kaczmarz(a, b, method="cgls", threads=2)
        assert result.threads == min(2, len(os.sched_getaffinity(0)))
        assert distance(result.x, x) < 1e-5
    assert kaczmarz(*gaussian(50, 10)[:2], threads=2).threads == 1


def test_the_start():
    a, b, x = gaussian(20, 50)
    start = np.ones(50)
    nearest = start + np.linalg.pinv(a) @ (b - a @ start)
    assert distance(kaczmarz(a, b[:, None], start, rtol=1e-10).x, nearest) < 1e-8
    assert start.tolist() == [1] * 50
    assert kaczmarz(a, b, x0=x).sweeps == 0


@pytest.mark.parametrize("method", ["auto", "accelerated", "cgls", "shuffle", "power", "two-level"])
def test_maxiter_and_callback(method):
    a, b, _ = gaussian(100, 95)
    for limit in (0, 1, 2.5, 12):
        seen = []
        result = kaczmarz(a, b, maxiter=limit, callback=seen.append, method=method, seed=0)
        assert (result.status, result.converged) == ("max_sweeps", False)
        assert limit - 1 < result.sweeps <= limit
        assert result.residual == pytest.approx(residual_of(a, b, result.x))
    assert 5 <= len(seen) <= 12
    assert residual_of(a, b, seen[0]) > residual_of(a, b, seen[-1])


def test_tolerances():
    a, b, _ = gaussian(200, 100)
    assert 1e-4 < kaczmarz(a, b, rtol=0, atol=0.5, seed=0).residual_norm <= 0.5
    assert kaczmarz(a, b, rtol=1e-14, seed=0).converged
    beyond = kaczmarz(a, b, rtol=0, seed=0)
    assert (beyond.status, beyond.residual < 1e-15, beyond.sweeps < 500) == ("stalled", True, True)


def test_bounded_least_squares():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        rows, columns = rng.integers(1, 50, 2)
        a = conditioned(rows, columns, min(rows, columns), 100, rng)
        b = rng.standard_normal(rows)
        box = (0, np.inf) if seed % 2 else (-rng.random(columns), rng.random(columns) + 0.1)
        result = kaczmarz(a, b, bounds=optimize.Bounds(*box) if seed % 3 else box, seed=seed)
        best = optimize.lsq_linear(a, b, box, method="bvls", tol=1e-13).x
        assert result.success, seed
        assert ((box[0] <= result.x) & (result.x <= box[1])).all(), seed
        assert result.residual <= residual_of(a, b, best) + 1e-6, seed


@pytest.mark.parametrize("method", ["auto", "shuffle", "uniform", "power", "greedy", "two-level"])
def test_a_bound_recovers_a_sparse_signal(method):
    a = gaussian(40, 60)[0]
    x = np.where(np.arange(60) % 15, 0, 1.0)
    result = kaczmarz(a, a @ x, bounds=(0, None), method=method, seed=0)
    assert result.x.min() >= 0
    assert distance(result.x, x) < 1e-4


def test_bounds_that_shut_out_zero():
    result = kaczmarz([[1, -2]], [0], bounds=(1, None))
    assert result.converged
    assert result.x.min() >= 1
    assert result.x[0] == pytest.approx(2 * result.x[1], abs=1e-5)


def test_a_seed_repeats_a_run():
    a, b, _ = gaussian(300, 30)
    for method in ("auto", "uniform", "power"):
        runs = [kaczmarz(a, b, method=method, threads=1, seed=s).x.tobytes() for s in (1, 1, 2)]
        assert runs[0] == runs[1] != runs[2]
    assert kaczmarz(a, b, seed=np.random.default_rng(0)).converged


def test_the_portable_loops_and_no_scipy():
    program = """if True:
        import sys, numpy as np
        from allsum.linalg import kaczmarz
        a = np.random.default_rng(0).standard_normal((203, 37))
        for form in (a, a.astype(np.float32), np.asfortranarray(a)):
            for method in ("auto", "cgls", "uniform", "power"):
                assert np.allclose(kaczmarz(form, form @ a[0], rtol=1e-12, method=method).x, a[0])
        assert "scipy" not in sys.modules
    """
    variables = os.environ | {"ALLSUM_PORTABLE_KERNELS": "1"}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True, timeout=60)
