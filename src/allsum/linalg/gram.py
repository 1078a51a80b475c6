"""What the adaptive rules need to keep the residual up to date: the cosines between rows."""

import numpy as np

from allsum._core import linalg as core
from allsum.linalg.csr import Array
from allsum.linalg.operands import Operator, as_operator

MAX_BYTES = 512 * 2**20


def prepare(a: Operator) -> tuple[core.Matrix | None, core.Matrix | None]:
    """With U the rows scaled to length 1, return UU' if it fits, or else U' if A is sparse.

    Given neither, the core multiplies by A at each step.
    """
    rows, columns = a.shape
    with np.errstate(all="ignore"):  # The core finds entries that are not finite, and says so.
        if a.pattern is None:
            copies = a.values.dtype != np.float64 or not a.values.flags.forc
            if 8 * rows * (rows + copies * columns) > MAX_BYTES:
                return None, None
            values = a.values.astype(np.float64, copy=False)
            gram = values @ values.T
            scales = _scales(gram.diagonal())
            gram *= scales
            gram *= scales[:, None]
            return core.Matrix(gram), None

        from scipy import sparse

        unit = sparse.csr_array((a.values, *a.pattern[::-1]), a.shape, np.float64, copy=True)
        unit.sum_duplicates()
        owners = np.repeat(np.arange(rows), np.diff(unit.indptr))
        unit.data *= _scales(np.bincount(owners, unit.data**2, rows))[owners]
        transposed = unit.T.tocsr()
        most_entries = min(np.square(np.diff(transposed.indptr), dtype=float).sum(), rows**2)
        if 12 * most_entries > MAX_BYTES:
            return None, as_operator(transposed).native
        product = unit @ transposed
        return as_operator(product.toarray() if 3 * product.nnz > rows**2 else product).native, None


def _scales(squares: Array) -> Array:
    return np.where(squares >= core.EMPTY, squares**-0.5, 0)
