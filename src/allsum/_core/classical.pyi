import numpy as np
from numpy.typing import NDArray

def route(
    vertex_count: int,
    tails: NDArray[np.int32],
    heads: NDArray[np.int32],
    capacity: NDArray[np.float64],
    sources: NDArray[np.int32],
    targets: NDArray[np.int32],
    loads: NDArray[np.float64],
    detours: bool,
    passes: int,
    /,
) -> list[list[int]]:
    """Return the arcs of each hop's path. See csrc/classical/router.h."""
