"""Finds a communicator for torch's default process group, whatever its backend."""

import weakref
from typing import Any

import torch.distributed as dist

from _allsum_torch import NAME
from allsum.runtime.communicator import Communicator
from allsum.torch.errors import InputError
from allsum.torch.group import ProcessGroup

# torch holds a group until the end, so all wrappers share the one beside another backend's.
_beside: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def world_communicator() -> Communicator:
    """Every rank must call it, as under another backend the first call connects afresh."""
    if not dist.is_initialized():
        raise InputError(
            f'ShuffleExchange needs a process group; call init_process_group("{NAME}") first'
        )
    group = dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        if group not in _beside:
            _beside[group] = dist.new_group(backend=NAME, timeout=_timeout_of(group))
        group = _beside[group]
    comm: Communicator = group.channel.comm
    return comm


def _timeout_of(group: Any) -> Any:
    """Return another backend's time-out, or None for torch's default if it does not tell."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None
