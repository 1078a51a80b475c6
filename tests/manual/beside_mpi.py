"""Under mpirun: checks what the page on moving from mpi4py says of both libraries."""

import numpy as np
import pytest
from manual.pages import blocks, rows, sections
from mpi4py import MPI

import allsum

PAGE = "docs/from-mpi4py.md"


def outcome(cell, names):
    rank, size = names["rank"], names["size"]
    x = np.random.default_rng(rank).integers(1000, size=(size, 2 * size))
    counts = [rank + other for other in range(size)]
    given = {
        "x": x,
        "y": np.full(x.size * (1 if "recv" in cell.lower() else size), -1),
        "counts": counts,
        "incoming": counts,
        "parts": np.split(x.ravel(), np.cumsum(counts))[:size],
        "part": x[0, : rank + 1],
        "lengths": list(range(1, size + 1)),
    }
    if "Scatter" in cell or "scatter_block" in cell:
        given["y"] = given["y"][: x.shape[1]]
    elif "Allreduce" in cell or "Scan" in cell or "Alltoall(" in cell:
        given["y"] = given["y"][: x.size]
    exec(cell.strip("`"), names, given)
    y = np.ravel([] if given["y"] is None else given["y"])
    return x.tolist(), y[y != -1].tolist()


def check_differences(world, comm):
    rank, size = comm.rank, comm.size

    def by_mpi(x, op=MPI.SUM):
        world.Allreduce(MPI.IN_PLACE, x, op)
        return x

    def square():
        return np.arange(4).reshape(2, 2).copy(order="F" if rank else "C")

    def column():
        return np.ones((3, 2))[:, 0]

    def one_nan():
        return np.where(np.arange(size) == rank, np.nan, 1)

    with pytest.raises((BufferError, ValueError)):
        by_mpi(column())
    assert (comm.all_reduce(column()) == size).all()
    assert (by_mpi(square()) != size * square()).any()
    assert (comm.all_reduce(square()) == size * square()).all()
    if MPI.get_vendor()[1][0] < 5:
        with pytest.raises(MPI.Exception):
            by_mpi(np.ones(2, np.float16))
    assert (comm.all_reduce(np.ones(2, np.float16)) == size).all()
    assert not np.isnan(by_mpi(one_nan(), MPI.MAX)).all()
    assert np.isnan(comm.all_reduce(one_nan(), "max")).all()

    assert (by_mpi(np.ones(2, np.int64 if rank else float)) != size).all()
    assert any(world.allgather(by_mpi(np.ones(2), MPI.MAX if rank else MPI.SUM)[0] != size))
    for x, op in (
        (np.ones(2, np.int64 if rank else float), "sum"),
        (np.ones(2), ("sum", "max")[rank > 0]),
    ):
        with pytest.raises(allsum.MismatchError):
            comm.split(0).all_reduce(x, op)

    longer, left, right = np.zeros(3), (rank - 1) % size, (rank + 1) % size
    world.Sendrecv(np.ones(2), right, recvbuf=longer, source=left)
    assert longer.tolist() == [1, 1, 0]
    with pytest.raises(allsum.MismatchError):
        comm.send(np.ones(2), right)
        comm.recv(longer, left)


def main():
    names = {}
    exec(blocks(PAGE, "python")[0].text, names)
    calls = rows(sections(PAGE)["calls"])
    for theirs, ours in calls:
        assert outcome(theirs, names) == outcome(ours, names), ours
    check_differences(names["world"], names["comm"])
    print(f"{len(calls)} calls agree\n", end="", flush=True)


if __name__ == "__main__":
    main()
