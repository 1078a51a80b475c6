"""This process's part in the job, from `Init` to `Finalize`, and the communicators that are open.

Even COMM_WORLD is a subgroup of the communicator from `allsum.init()`. A rank that finalizes
closes those first, so a rank that still waits for it raises at once. Only then does it wait for the
others, as MPI does.
"""

import sys
import threading

from allsum._core import messages as core
from allsum.errors import PeerError
from allsum.mpi.constants import ERR_OTHER
from allsum.mpi.exceptions import MpiError
from allsum.mpi.pickling import pickle
from allsum.mpi.trust import ranks_are_trusted
from allsum.runtime import shutdown
from allsum.runtime.bootstrap.launchers import find_launch_info
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.future import call_of
from allsum.runtime.init import join


class Session:
    def __init__(self) -> None:
        self.initialized = self.finalized = False
        self.job_rank, self.job_size = 0, 1
        self.main_thread: int | None = None
        self._job: Communicator | None = None
        self._open: dict[Communicator, None] = {}  # Pending calls outlive a program's references.
        self._freed: list[Communicator] = []  # Those that still had calls pending.
        self._losses: list[PeerError] = []  # From closing communicators, for `finish` to raise.
        self._lock = threading.Lock()

    def start(self, timeout_s: float) -> tuple[Communicator, Communicator]:
        """Join the job, and return the communicators for COMM_WORLD and COMM_SELF."""
        if self.initialized:
            raise MpiError(ERR_OTHER, "MPI is initialized already. Importing MPI does that")
        shutdown.register(self.finish)  # Before the job's own, so that it runs first.
        launch = find_launch_info()
        job = self._job = join(launch, timeout_s)
        pickle._trusts_ranks = ranks_are_trusted(group_of(job), launch)
        core.make_patient(group_of(job).native)
        group_of(job).messages.advice = "This communicator has failed."
        self.job_rank, self.job_size = job.rank, job.size
        self.initialized, self.main_thread = True, threading.get_ident()
        world = job.subgroup(range(job.size), "COMM_WORLD")
        return self.keep(world), self.keep(job.subgroup([job.rank], "COMM_SELF"))

    def keep(self, comm: Communicator) -> Communicator:
        """Hold a communicator open until it is freed."""
        core.make_patient(group_of(comm).native)
        self._open[comm] = None
        return comm

    def free(self, comm: Communicator) -> None:
        """Close a communicator. If it has calls pending, a later `free` or `finish` does."""
        with self._lock:
            self._freed.append(comm)
            idle = [each for each in self._freed if core.is_idle(group_of(each).native)]
            self._freed = [each for each in self._freed if each not in idle]
        for each in idle:
            self._open.pop(each, None)
            self._close(each)

    def finish(self) -> None:
        """Deliver what was sent, wait for the other ranks, and leave."""
        job, self._job = self._job, None
        if job is None or group_of(job).job.engine.inherited:
            return
        self.finalized = True
        shutdown.unregister(self.finish)
        if shutdown.crashed():
            for comm in self._open:
                group_of(comm).native.abort(getattr(sys, "last_value", "it raised an exception"))
            return
        with job:
            for comm in self._open:
                self._close(comm)
            _await_other_ranks(job)
        if self._losses:
            raise self._losses[0]

    def _close(self, comm: Communicator) -> None:
        try:
            comm.close()
        except PeerError as error:  # The other communicators can still deliver their messages.
            self._losses.append(error)


def _await_other_ranks(job: Communicator) -> None:
    """A rank that has failed says so by its own exit status, so only a time-out is raised."""
    barrier = call_of(job.barrier(wait=False))
    barrier.await_end()
    fault = group_of(job).native.fault()
    if fault and fault.cause == "timeout":
        barrier.wait()


session = Session()
