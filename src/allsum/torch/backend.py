"""Makes the process groups that torch asks for."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist

from _allsum_torch import NAME
from allsum import errors
from allsum.runtime.join import join
from allsum.runtime.launchers import Invitation
from allsum.torch.channel import Channel
from allsum.torch.errors import InputError, translate
from allsum.torch.group import ProcessGroup
from allsum.torch.store import TorchStore, keep_serving


def create_group(options: Any) -> ProcessGroup:
    """Return a group. torch calls this on its members only."""
    _refuse_mixture(_requested_backends())
    ranks, world = list(options.global_ranks_in_group), dist.group.WORLD
    name = f"group {options.group_id}" if ranks else "world"
    timeout_s = options.timeout.total_seconds()
    try:
        if ranks and isinstance(world, ProcessGroup):
            channel = world.channel.child(ranks, name)
            channel.comm.timeout = timeout_s
        else:
            store = TorchStore(options.store)
            invitation = Invitation(options.group_rank, options.group_size, store)
            channel = Channel(join(invitation, timeout_s, name=name), _admit)
    except errors.Error as error:
        raise translate(error) from None
    hosts_store = not ranks and options.group_rank == 0 and options.group_size > 1
    on_shutdown = functools.partial(keep_serving, options.store) if hosts_store else None
    return ProcessGroup(channel, options.store, on_shutdown)


def _requested_backends() -> dict[str, str]:
    """Return the backend for each device type. torch does not pass it, but our caller holds it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(dist.distributed_c10d):
            config = frame.f_locals.get("backend_config")
            return dict(getattr(config, "device_backend_map", {}))
    return {}


def _refuse_mixture(backends: dict[str, str]) -> None:
    """torch makes a group that is written in Python the whole group, and drops its partners."""
    others = sorted(set(backends.values()) - {NAME})
    if others:
        wish = ",".join(f"{device}:{backend}" for device, backend in backends.items())
        raise InputError(
            f'"{wish}" would lose {others[0]}, as torch cannot join allsum and another backend in '
            f'one group. Make two: init_process_group("{others[0]}"), then '
            f'new_group(backend="{NAME}"), and pass that as group= where allsum is to be used'
        )


def _admit(device: torch.device) -> None:
    """Refuse a device whose tensors we cannot stage, or that was promised to another backend."""
    if device.type != "cuda":
        raise InputError(f"allsum takes tensors on the CPU or on a CUDA device, not on {device}")
    # In case a version of torch kept the request from `create_group`.
    for group, config in dist.distributed_c10d._world.pg_backend_config.items():
        if isinstance(group, ProcessGroup):
            _refuse_mixture(dict(pair.split(":") for pair in config.split(",")))
