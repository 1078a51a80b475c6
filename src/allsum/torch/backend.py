"""Makes the process groups that torch asks for."""

import dataclasses
import functools
import weakref
from contextlib import closing
from typing import Any

import torch.distributed as dist

from _allsum_torch import NAME
from allsum.runtime.bootstrap.launchers import LaunchInfo
from allsum.runtime.bootstrap.torch_store import TorchStore
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.init import join
from allsum.settings import EnvSettings
from allsum.torch import compat
from allsum.torch.errors import InputError, translated_errors
from allsum.torch.process_group import AllsumProcessGroup
from allsum.torch.store import avoid_old_keys, keep_serving, take_over
from allsum.torch.submitter import Submitter

_ADVICE = "This process group is closed; destroy it and create a new one to go on."

# For each default group of another backend, an allsum group of the same ranks.
_companions: weakref.WeakKeyDictionary[Any, AllsumProcessGroup] = weakref.WeakKeyDictionary()


def create_group(options: Any) -> AllsumProcessGroup:
    """Return a group. torch calls this on its members only."""
    compat.require_supported_version()
    compat.refuse_mixed_backends()
    with translated_errors():
        if options.global_ranks_in_group:
            return AllsumProcessGroup(options, _open_subgroup(options))
        hosts_store = options.group_rank == 0 and options.group_size > 1
        if hosts_store:
            take_over(options.store)
        submitter = Submitter(_join(options, "world"))
    avoid_old_keys(options.store)
    on_shutdown = functools.partial(keep_serving, options.store) if hosts_store else None
    return AllsumProcessGroup(options, submitter, on_shutdown)


def world_communicator() -> Communicator:
    """Return a communicator of the default group's ranks, whatever its backend.

    Every rank must call it, because under another backend the first call makes new connections.
    """
    if not dist.is_initialized():
        raise InputError(f'there is no process group yet; call init_process_group("{NAME}") first')
    group = dist.group.WORLD
    if not isinstance(group, AllsumProcessGroup):
        if group not in _companions:
            _companions[group] = dist.new_group(backend=NAME, timeout=compat.timeout_of(group))
        group = _companions[group]
    return group.submitter.comm


def _open_subgroup(options: Any) -> Submitter:
    world, name = dist.group.WORLD, f"group {options.group_id}"
    if not isinstance(world, AllsumProcessGroup):
        return Submitter(_join(options, name))
    submitter = world.submitter.child(options.global_ranks_in_group, name)
    submitter.comm.timeout = options.timeout.total_seconds()
    return submitter


def _join(options: Any, name: str) -> Communicator:
    """Start a new job, whose ranks find each other through the group's store."""
    settings, ranks = EnvSettings.read(), options.global_ranks_in_group
    if ranks and ranks != list(range(dist.get_world_size())):
        # A network or a plan describes all the ranks, in order.
        settings = dataclasses.replace(settings, network=None, plan=None)
    with closing(TorchStore(options.store)) as store:
        launch = LaunchInfo(options.group_rank, options.group_size, store)
        comm = join(launch, options.timeout.total_seconds(), name=name, settings=settings)
    group_of(comm).messages.advice = _ADVICE
    return comm
