"""`allsum.init()`."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from allsum.runtime.bootstrap.launchers import Address, Store, find_launch_info
from allsum.runtime.communicator import Communicator
from allsum.runtime.join import join
from allsum.settings import Settings

if TYPE_CHECKING:
    from allsum.network import Network, NetworkSource
    from allsum.runtime.join import PlanSource


def init(
    network: NetworkSource | None = None,
    timeout: float = 600,
    *,
    plan: PlanSource | None = None,
    rank: int | None = None,
    size: int | None = None,
    address: str | Address | None = None,
) -> Communicator:
    """Join the job, and return the communicator of all its ranks. Every rank must call it.

    `rank`, `size` and rank 0's `address` come from the launcher unless they are given; with
    neither, the job has one rank. `network` is a shape, a file or a `Network`, and defaults to
    ALLSUM_NETWORK; without either it is measured. `plan`, or ALLSUM_PLAN, is a saved plan to run
    once it is verified. `timeout` is in seconds, and limits start-up and each call.

    Raises `InputError` for bad settings, `PeerError` if a rank dies or cannot be reached, and
    `TimeoutError` if one does not come.
    """
    return join(find_launch_info(rank, size, address, _borrow_store), timeout, network, plan)


def probe(timeout: float) -> tuple[int, Network]:
    """Join the job only to measure its network. Return this rank's number, and the network."""
    settings = replace(Settings.read(), network=None, plan=None, measure_afresh=True)
    launch = find_launch_info(None, None, None, _borrow_store)
    with join(launch, timeout, settings=settings) as comm:
        return comm.rank, comm.network


def _borrow_store(master: Address) -> Store | None:
    """Return torch's store if that, and not our rank 0, has the master's port."""
    distributed = sys.modules.get("torch.distributed")
    initialised = (
        distributed is not None and distributed.is_available() and distributed.is_initialized()
    )
    if not initialised and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # The backend keeps torch's server on that port for a while after its group is destroyed.
        if store := sys.modules.get("allsum.torch.store"):
            store.stop_serving()
        return None
    from allsum.torch.store import borrow_store

    return borrow_store(master)
