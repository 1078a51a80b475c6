"""The solver's entry points."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from allsum._core import linalg as core
from allsum.errors import InputError
from allsum.linalg import gram, operands
from allsum.linalg.csr import Array
from allsum.linalg.peers import Peers
from allsum.linalg.result import Result
from allsum.linalg.settings import SolverOptions
from allsum.network.documents import show
from allsum.runtime.communicator import Communicator

Callback = Callable[[Array], object]
Progress = Callable[[float, float], object]

# Reading all of A may cost more than a solve, so its scale is checked only after one of these. A
# row whose squares leave the range of floats takes no step, and so the rules stall.
_SUSPECT = ("out_of_range", "stalled")


def kaczmarz(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-6,
    atol: float = 0.0,
    maxiter: float | None = None,
    bounds: Any = None,
    callback: Callback | None = None,
    progress: Progress | None = None,
    method: str = "auto",
    exponent: float = 2.0,
    relaxation: float = 1.0,
    reads: str = "live",
    guard: bool = True,
    own_rows: bool = True,
    threads: int | None = None,
    seed: "int | np.random.Generator | None" = None,
    comm: Communicator | None = None,
) -> Result:
    """Solve Ax = b until ‖b - Ax‖ ≤ max(rtol ‖b‖, atol), or by least squares if nothing does.

    Least squares leaves out directions in which A, with its columns scaled to length 1, is under
    the precision of its type. It also leaves out those under `rtol`, unless they explain far more
    of b than they would of noise. So nearly collinear columns do not blow x up.

    Args:
        A: A real matrix, dense or in any of SciPy's sparse formats. It is never changed.
        b: One entry for each row.
        x0: Where to start; zeros by default, which leads to the solution of least norm.
        maxiter: The most sweeps to make. A sweep is one step for each row.
        bounds: `(lower, upper)` for x, each a number, a vector or None.
        callback: Called with a copy of x after each sweep or iteration, and at the end.
        progress: Called every 50 ms or so with the sweeps made and an estimate of the residual.
        method: "auto" combines "shuffle", "accelerated" and "cgls" as it goes. The rules "shuffle",
            "uniform", "norm", "power" and "greedy" take plain steps, on lock-free threads if asked
            to, and need a consistent system. So does "two-level", the power rule across ranks.
        exponent: The power rule draws a row in proportion to this power of its residual.
        relaxation: The length of a step, between 0 and 2.
        reads: Whether a rule's threads read the residual "live" or from a "snapshot".
        guard: Whether to roll back and halve the step when a rule's threads diverge.
        own_rows: Whether each of a rule's threads keeps to its own rows.
        threads: The most to use. By default every core where that is faster, but one for a rule or
            with `comm`.
        seed: With one thread, the same seed gives the same bits.
        comm: If given, every rank calls with its own rows of A and b, and gets the same x.

    Raises:
        InputError: For a wrong argument. With `comm` all ranks raise, and it goes on working.
    """
    settings = SolverOptions(
        method, rtol, atol, maxiter, exponent, relaxation, reads, guard, own_rows, threads, seed
    )
    if comm is not None and not isinstance(comm, Communicator):
        raise InputError(f"comm must be a Communicator from allsum.init(), not {show(comm)}")
    if comm is None or comm.size == 1:
        return _solve_alone(_prepare(A, b, x0, bounds, settings, callback, progress, 1))
    peers = Peers(comm)
    with peers.together():
        with peers.agreeing():
            task = _prepare(A, b, x0, bounds, settings, callback, progress, comm.size)
        return _solve_together(task, peers, comm.rank)


def simulate_delays(
    A: Any,
    b: Any,
    workers: int,
    *,
    rtol: float = 1e-6,
    maxiter: float | None = None,
    method: str = "power",
    exponent: float = 2.0,
    relaxation: float = 1.0,
    reads: str = "live",
    guard: bool = True,
    own_rows: bool = True,
    seed: "int | np.random.Generator | None" = None,
) -> Result:
    """Solve as `workers` lock-free threads would, in a model of their delays run by one thread.

    Each step lands `workers - 1` steps after its row was chosen. It reads its residual at the
    choice ("snapshot") or half way to landing ("live"). The options are those of `kaczmarz`.
    """
    settings = SolverOptions(
        method, rtol, 0, maxiter, exponent, relaxation, reads, guard, own_rows, workers, seed, True
    )
    return _solve_alone(_prepare(A, b, None, None, settings, None, None, 1))


@dataclass(slots=True)
class _PreparedSolve:
    a: operands.Operator
    b: Array
    b_peak: float
    x: Array
    bounds: Array
    cosines: tuple[core.Matrix | None, core.Matrix | None]
    settings: SolverOptions
    iterated: Callable[[bytearray], object] | None
    progress: Progress | None

    def run(self, rank: int, rank_rows: list[int], peers: Peers | None = None) -> dict[str, Any]:
        system = (self.a.native, self.b, self.x, self.bounds, *self.cosines)
        hooks = (self.progress, self.iterated, peers.sum if peers else None)
        return core.solve(*system, self.settings, rank, rank_rows, *hooks)


def _prepare(
    matrix: Any,
    b: Any,
    x0: Any,
    bounds: Any,
    settings: SolverOptions,
    callback: Callback | None,
    progress: Progress | None,
    ranks: int,
) -> _PreparedSolve:
    a = operands.as_operator(matrix)
    rows, columns = a.shape
    settings.resolve(rows, columns, ranks)
    settings.precision = a.precision if rows else 0.0
    b, b_peak = operands.as_vector("b", b, rows, "rows")
    x = np.zeros(columns)
    if x0 is not None:
        x[:], peak = operands.as_vector("x0", x0, columns, "columns")
        operands.check_scale("x0", max(peak, 1))
    box = operands.as_bounds(bounds, columns)
    if box.size and settings.method == "accelerated":
        raise InputError("method 'accelerated' cannot keep to bounds; 'auto' can")
    for name, hook in (("callback", callback), ("progress", progress)):
        if hook is not None and not callable(hook):
            raise InputError(f"{name} must be a function, not {show(hook)}")
    iterated = None if callback is None else lambda data: callback(np.frombuffer(data))
    cosines = gram.prepare(a) if settings.keeps_residual else (None, None)
    return _PreparedSolve(a, b, b_peak, x, box, cosines, settings, iterated, progress)


def _solve_alone(task: _PreparedSolve) -> Result:
    operands.check_scale("b", task.b_peak)
    rows = task.a.shape[0]
    fields = task.run(0, [rows])
    if fields["status"] in _SUSPECT:
        fields["status"] = _final_status(fields["status"], task.a.largest())
    return _result(task, fields, rows)


def _solve_together(task: _PreparedSolve, peers: Peers, rank: int) -> Result:
    settings = task.settings
    same = {"the number of A's columns": task.a.shape[1], "x0": task.x, "bounds": task.bounds}
    for name in ("method", "rtol", "atol", "maxiter", "relaxation", "exponent"):
        same[name] = getattr(settings, name)
    rank_rows, settings.seed = peers.compare(task.a.shape[0], settings.seed, same)
    operands.check_scale("b", peers.largest(task.b_peak))
    settings.precision = peers.largest(settings.precision)
    task.iterated = task.iterated and peers.deferring(task.iterated)
    task.progress = task.progress and peers.deferring(task.progress)
    fields = task.run(rank, rank_rows, peers)
    suspect = fields["status"] in _SUSPECT
    with peers.agreeing():
        largest = task.a.largest() if suspect else 0
    if suspect:
        fields["status"] = _final_status(fields["status"], peers.largest(largest))
    return _result(task, fields, sum(rank_rows))


def _final_status(status: str, largest: float) -> str:
    """Refuse A if its scale explains a suspect status. Else return the status to report."""
    operands.check_scale("A", largest)
    if status != "out_of_range":
        return status
    return "diverged" if largest else "least_squares"


def _result(task: _PreparedSolve, fields: dict[str, Any], rows: int) -> Result:
    stages = fields.pop("stages")
    steps = sum(count for _, count in stages)
    rows = max(rows, 1)
    return Result(
        x=task.x,
        sweeps=steps / rows,
        steps=steps,
        method=stages[-1][0] if stages else task.settings.method,
        stages=tuple((name, count / rows) for name, count in stages if count),
        **fields,
    )
