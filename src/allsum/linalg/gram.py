"""What the adaptive rules need to keep the residual up to date: the cosines between rows.

With U the rows of A scaled to length 1, that is UU'. If it is too large, the core works out one row
of it at each step: from U' if A is sparse, and else by a product with A.
"""

import numpy as np

from allsum._core import linalg as core
from allsum.linalg.csr import Array
from allsum.linalg.operands import Operator, as_operator

MAX_BYTES = 512 * 2**20
# Multiplications in one call of BLAS or of SciPy, which Ctrl-C has to wait for.
_DENSE_WORK, _SPARSE_WORK = 2**32, 2**28


def prepare(a: Operator) -> tuple[core.Matrix | None, core.Matrix | None]:
    """Return UU' and U', of which at most one is there."""
    with np.errstate(all="ignore"):  # The core finds entries that are not finite, and says so.
        return (_of_dense(a.values), None) if a.pattern is None else _of_sparse(a, *a.pattern)


def _of_dense(values: Array) -> core.Matrix | None:
    rows, columns = values.shape
    copies = values.dtype != np.float64 or not values.flags.forc
    if 8 * rows * (rows + copies * columns) > MAX_BYTES:
        return None
    values = values.astype(np.float64, copy=copies)
    gram, step = np.empty((rows, rows)), _DENSE_WORK // (values.size + 1) + 1
    for start in range(0, rows, step):
        np.matmul(values[start : start + step], values.T, out=gram[start : start + step])
    scales = _scales(gram.diagonal())
    gram *= scales
    gram *= scales[:, None]
    return core.Matrix(gram)


def _of_sparse(
    a: Operator, starts: Array, indices: Array
) -> tuple[core.Matrix | None, core.Matrix | None]:
    from scipy import sparse

    rows = a.shape[0]
    unit = sparse.csr_array((a.values, indices, starts), a.shape, np.float64, copy=True)
    unit.sum_duplicates()
    owners = np.repeat(np.arange(rows), np.diff(unit.indptr))
    unit.data *= _scales(np.bincount(owners, unit.data**2, rows))[owners]
    transposed = unit.T.tocsr()
    work = np.square(np.diff(transposed.indptr), dtype=float).sum()
    if work > _SPARSE_WORK or 12 * min(work, rows**2) > MAX_BYTES:
        return None, as_operator(transposed).native
    gram = unit @ transposed
    return as_operator(gram.toarray() if 3 * gram.nnz > rows**2 else gram).native, None


def _scales(squares: Array) -> Array:
    return np.where(squares >= core.EMPTY, squares**-0.5, 0)
