"""Makes the process groups that torch asks for."""

import dataclasses
import functools
import inspect
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from _allsum_torch import NAME
from allsum import errors
from allsum.runtime.bootstrap.launchers import LaunchInfo
from allsum.runtime.join import join
from allsum.settings import Settings
from allsum.torch import compat
from allsum.torch.channel import Channel
from allsum.torch.errors import InputError, translate
from allsum.torch.group import ProcessGroup
from allsum.torch.store import TorchStore, keep_serving, take_over


def create_group(options: Any) -> ProcessGroup:
    """Return a group. torch calls this on its members only."""
    compat.require_supported_version()
    _refuse_mixture(_requested_backends())
    ranks, world = list(options.global_ranks_in_group), dist.group.WORLD
    name = f"group {options.group_id}" if ranks else "world"
    timeout_s = options.timeout.total_seconds()
    hosts_store = not ranks and options.group_rank == 0 and options.group_size > 1
    if hosts_store:
        take_over(options.store)
    try:
        if ranks and isinstance(world, ProcessGroup):
            channel = world.channel.child(ranks, name)
            channel.comm.timeout = timeout_s
        else:
            with closing(TorchStore(options.store)) as store:
                launch = LaunchInfo(options.group_rank, options.group_size, store)
                comm = join(launch, timeout_s, name=name, settings=_settings(ranks))
            channel = Channel(comm, _admit)
    except errors.Error as error:
        raise translate(error) from None
    on_shutdown = functools.partial(keep_serving, options.store) if hosts_store else None
    return ProcessGroup(channel, options.store, on_shutdown)


def _settings(ranks: list[int]) -> Settings:
    """Return the settings of a new job. A network or a plan describes all the ranks, in order."""
    settings = Settings.read()
    if not ranks or ranks == list(range(dist.get_world_size())):
        return settings
    return dataclasses.replace(settings, network=None, plan=None)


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
    """Refuse a device whose tensors we cannot stage."""
    if device.type != "cuda":
        raise InputError(f"allsum takes tensors on the CPU or on a CUDA device, not on {device}")
