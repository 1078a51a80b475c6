"""allsum under torchft, which makes a new group whenever a replica dies or joins.

Only this module needs torchft.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft.process_group import ProcessGroupWrapper

from allsum.errors import Error
from allsum.runtime.bootstrap.launchers import LaunchInfo
from allsum.runtime.communicator import group_of
from allsum.runtime.transport.link_monitor import LinkStats
from allsum.torch import compat
from allsum.torch.backend import join_through
from allsum.torch.errors import translate
from allsum.torch.process_group import AllsumProcessGroup

__all__ = ["DistributedDataParallel", "ProcessGroupAllsum"]


class ProcessGroupAllsum(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of `torchft.ProcessGroupGloo`. `timeout` limits re-forming and each call.

    The members change, so ALLSUM_NETWORK and ALLSUM_PLAN do not apply: links are measured, once.
    """

    _pg: AllsumProcessGroup | None

    def getBackendName(self) -> str:
        return "torchft-allsum"

    def stats(self) -> list[LinkStats]:
        """Return this replica's traffic on each link since the group was last formed."""
        return group.stats() if (group := self._pg) else []

    def errored(self) -> Exception | None:
        """Return why the group has failed, if it has. torchft then drops the step and re-forms."""
        if not (current := self._pg):
            return None
        group = group_of(current.submitter.comm)
        fault = group.native.fault()
        return translate(group.native.error(fault)) if fault else None

    def abort(self, errored: bool = True) -> None:
        """End all calls, and free the connections and threads. torchft calls it to re-form."""
        group = self._pg
        super().abort(errored)
        if group:
            group_of(group.submitter.comm).job.close(finish=False)

    def shutdown(self) -> None:
        """Finish pending calls, and leave."""
        group, self._pg = self._pg, None
        if group:
            group.shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        """Limit the calls that are made from now on, in this group and later ones."""
        if group := self._pg:
            group.set_timeout(timeout)
        super().set_timeout(timeout)

    def _create_pg(self, store: Any, rank: int, world_size: int) -> AllsumProcessGroup:
        compat.require_supported_version()
        launch, name = LaunchInfo(rank, world_size, separate_jobs=True), f"quorum {self._quorum_id}"
        timeout_s = self._timeout.total_seconds()
        try:
            submitter = join_through(store, launch, timeout_s, name, whole_network=False)
        except Error as error:
            # Start-up's tasks hold the error in a cycle. Through its frames, they would hold
            # torchft's connection to the store until the next full collection.
            raise translate(error.with_traceback(None)) from error.__context__
        group_of(submitter.comm).messages.advice = "torchft will form a new group."
        return AllsumProcessGroup(submitter, store)


class DistributedDataParallel(torchft.DistributedDataParallel):  # type: ignore[misc]
    """torchft's, but it outlives a death during `backward()`.

    torchft's own hook raises once an all-reduce has failed, as under Gloo (0.2, ddp.py).
    """

    @staticmethod
    def _comm_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        state.allreduce(bucket.buffer()).wait()  # The manager notes a failure, and drops the step.
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future
