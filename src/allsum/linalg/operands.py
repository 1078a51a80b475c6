"""Turns the caller's A, b, x0 and bounds into what the core reads, or says what is wrong."""

import mmap
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from allsum._core import linalg as core
from allsum.errors import InputError
from allsum.linalg import csr
from allsum.linalg.csr import Array
from allsum.network.documents import show

MAX_ROWS = 2**32 - 2
_PACKED_BYTES = 2**30
# Least squares forms products of six entries, which must stay within a float's range.
SMALLEST, LARGEST = 1e-50, 1e50
# The relative error of float16 and float32. For other types the solver's own errors set the limit.
_PRECISION, _SOLVER_PRECISION = {"e": 2.0**-10, "f": 2.0**-23}, 1e-13


class Operator(NamedTuple):
    """A matrix. It shares the caller's memory where the core can read that well."""

    native: core.Matrix
    shape: tuple[int, int]
    values: Array
    precision: float  # The relative error of an entry, from the dtype that the caller gave.
    pattern: tuple[Array, Array] | None = None  # CSR's `indptr` and `indices`.

    def largest(self) -> float:
        """Return the largest magnitude. Raise if there is an entry that is not finite."""
        largest = 0.0
        for start, block in self._blocks():
            if not np.isfinite(block).all():
                at = np.argwhere(~np.isfinite(block))[0]
                row, column = start + at[0], at[-1]
                if self.pattern:
                    starts, indices = self.pattern
                    row, column = starts.searchsorted(row, "right") - 1, indices[row]
                raise InputError(f"A[{row}, {column}] is {block[tuple(at)]}; A must be finite")
            largest = max(largest, float(np.abs(block).max(initial=0)))
        return largest

    def _blocks(self) -> Iterator[tuple[int, Array]]:
        length = self.pattern[0][-1] if self.pattern else self.shape[0]
        step = 2**20 if self.pattern else 2**20 // max(self.shape[1], 1) + 1
        for start in range(0, length, step):
            yield start, self.values[start : min(start + step, length)]


def as_operator(a: Any) -> Operator:
    """Accept what NumPy makes a matrix of, or any of SciPy's sparse formats."""
    if is_sparse(a):
        _check_shape(a.shape)
        return _from_sparse("A", a)
    if hasattr(a, "matvec"):
        raise InputError("A must be an array or a sparse matrix: a LinearOperator has no rows")
    values = _as_real("A", a)
    _check_shape(values.shape)
    precision = _PRECISION.get(values.dtype.char, _SOLVER_PRECISION)
    if values.dtype not in csr.FLOATS or not values.flags.aligned or _worth_packing(values):
        values = values.astype(np.float32 if values.dtype.char in "ef" else np.float64, order="C")
    return Operator(core.Matrix(values), (values.shape[0], values.shape[1]), values, precision)


def as_vector(name: str, given: Any, length: int, per: str) -> tuple[Array, float]:
    """Return a finite float64 vector with an entry for each row or column, and its peak."""
    if is_sparse(given) and given.shape in ((length,), (length, 1)):
        given = to_dense(name, given)
    shape = given.shape if is_sparse(given) else (given := _as_real(name, given)).shape
    if shape not in ((length,), (length, 1)):
        several = len(shape) == 2 and shape[0] == length and shape[1] > 1
        hint = "; solve for one column at a time" if several else ""
        raise InputError(f"A has {length} {per}, but {name} has shape {shape}{hint}")
    vector = csr.packed(given.reshape(length), np.float64)
    peak = float(np.abs(vector).max(initial=0))
    if not peak < np.inf:
        at = np.flatnonzero(~np.isfinite(vector))[0]
        raise InputError(f"{name}[{at}] is {vector[at]}; {name} must be finite")
    return vector, peak


def to_dense(name: str, given: Any) -> Any:
    """Return a sparse array's dense form, once its indices have been checked."""
    from scipy import sparse

    checked = _from_sparse(name, given)
    assert checked.pattern
    rows = sparse.csr_array((checked.values, *checked.pattern[::-1]), checked.shape)
    return rows.toarray().reshape(given.shape)


def as_bounds(bounds: Any, length: int) -> Array:
    """Return the lower bounds followed by the upper ones, or nothing if there are none."""
    if bounds is None:
        return np.empty(0)
    try:
        sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
        given_lower, given_upper = sides
    except (TypeError, ValueError):
        raise InputError(f"bounds must be a pair (lower, upper), not {show(bounds)}") from None
    lower = _as_bound("the lower bound", -np.inf if given_lower is None else given_lower, length)
    upper = _as_bound("the upper bound", np.inf if given_upper is None else given_upper, length)
    wrong = np.flatnonzero(~((lower <= upper) & (lower <= LARGEST) & (upper >= -LARGEST)))
    if wrong.size:
        at = wrong[0]
        raise InputError(f"the bounds of x[{at}], {lower[at]} and {upper[at]}, leave it no value")
    return np.concatenate([lower, upper]) if np.isfinite([lower, upper]).any() else np.empty(0)


def check_scale(name: str, peak: float) -> None:
    """Refuse an operand whose largest magnitude is too far from 1."""
    if peak and not SMALLEST <= peak <= LARGEST:
        raise InputError(
            f"the largest entry of {name} is {peak:.3g}; rescale the system to bring it between "
            f"{SMALLEST:g} and {LARGEST:g}"
        )


def is_sparse(a: object) -> bool:
    """Say whether this is one of SciPy's sparse matrices, without importing SciPy."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and not isinstance(a, np.ndarray) and sparse.issparse(a)


def _worth_packing(values: Array) -> bool:
    """Rows that are not contiguous are slow to read, which matters unless A is very tall."""
    rows, columns = values.shape
    if values.strides[1] == values.itemsize or rows >= 8 * columns or values.nbytes > _PACKED_BYTES:
        return False
    owner: Any = values
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return not isinstance(owner, mmap.mmap)


def _as_bound(name: str, given: Any, length: int) -> Array:
    side = _as_real(name, given)
    if side.shape not in ((), (1,), (length,)):
        raise InputError(f"A has {length} columns, but {name} has shape {side.shape}")
    return np.broadcast_to(side.astype(np.float64), length)


def _as_real(name: str, given: Any) -> Array:
    if type(given) is not np.ndarray and np.ma.is_masked(given):
        raise InputError(f"{name} has masked entries; fill them, or leave their rows out")
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    _check_real(name, array.dtype, given)
    return array


def _check_real(name: str, dtype: np.dtype[Any], given: object) -> None:
    if dtype.kind == "c":
        raise InputError(f"{name} is complex; only real systems can be solved")
    if dtype.kind not in "fiub":
        raise InputError(f"{name} must hold real numbers, not {dtype}: {show(given)}")


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise InputError(f"A must have two dimensions, but has shape {shape}")
    if shape[0] > MAX_ROWS:
        raise InputError(f"A has {shape[0]} rows, and one process may hold {MAX_ROWS}")


def _from_sparse(name: str, given: Any) -> Operator:
    shape = (given.shape[0] if given.ndim == 2 else 1, given.shape[-1])
    _check_real(name, given.dtype, given)
    try:
        values, starts, indices = csr.arrays_of(given, shape)
        native = core.Matrix(values, starts, indices, shape[1])
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError(f"{name} is a damaged {given.format.upper()} matrix: {error}") from None
    precision = _PRECISION.get(given.dtype.char, _SOLVER_PRECISION)
    return Operator(native, shape, values, precision, (starts, indices))
