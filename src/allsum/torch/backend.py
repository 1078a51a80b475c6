"""Makes the process groups that torch asks for."""

import dataclasses
import functools
import weakref
from contextlib import closing
from typing import Any

import torch.distributed as dist

from _allsum_torch import NAME
from allsum import errors
from allsum.runtime.bootstrap.launchers import LaunchInfo
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.join import join
from allsum.settings import Settings
from allsum.torch import compat
from allsum.torch.errors import InputError, translate
from allsum.torch.process_group import AllsumProcessGroup
from allsum.torch.store import TorchStore, keep_serving, take_over
from allsum.torch.submitter import Submitter

_ADVICE = "This process group is closed; destroy it and create a new one to go on."

# For each default group of another backend, an allsum group of the same ranks.
_companions: weakref.WeakKeyDictionary[Any, AllsumProcessGroup] = weakref.WeakKeyDictionary()


def create_group(options: Any) -> AllsumProcessGroup:
    """Return a group. torch calls this on its members only."""
    compat.require_supported_version()
    compat.refuse_mixed_backends()
    ranks, world = list(options.global_ranks_in_group), dist.group.WORLD
    name = f"group {options.group_id}" if ranks else "world"
    timeout_s = options.timeout.total_seconds()
    hosts_store = not ranks and options.group_rank == 0 and options.group_size > 1
    if hosts_store:
        take_over(options.store)
    try:
        if ranks and isinstance(world, AllsumProcessGroup):
            submitter = world.submitter.child(ranks, name)
            submitter.comm.timeout = timeout_s
        else:
            with closing(TorchStore(options.store)) as store:
                launch = LaunchInfo(options.group_rank, options.group_size, store)
                comm = join(launch, timeout_s, name=name, settings=_settings(ranks))
            group_of(comm).messages.advice = _ADVICE
            submitter = Submitter(comm)
    except errors.Error as error:
        raise translate(error) from None
    on_shutdown = functools.partial(keep_serving, options.store) if hosts_store else None
    return AllsumProcessGroup(submitter, options.store, on_shutdown)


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


def _settings(ranks: list[int]) -> Settings:
    """Return the settings of a new job. A network or a plan describes all the ranks, in order."""
    settings = Settings.read()
    if not ranks or ranks == list(range(dist.get_world_size())):
        return settings
    return dataclasses.replace(settings, network=None, plan=None)
