"""Refuses subgroups that their members made in different orders.

As with Gloo, the nth group of some ranks is the same group on each of them, and its members may
give it different descriptions. But if one `group_desc` is the first group on one rank and the
second on another, their calls would be crossed. The ranks compare through torch's store, so that
`new_group` still waits for nobody.
"""

import json
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from allsum.runtime.communicator import Communicator, group_of
from allsum.torch import compat
from allsum.torch.errors import MismatchError

_SHOWN = 8  # Of each rank's latest descriptions, in an error.

# By default group and ranks: a prefix that no earlier job used in the store, and the descriptions.
_made: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], tuple[str, list[str]]]]
_made = weakref.WeakKeyDictionary()


def check_order(ranks: tuple[int, ...], description: str, comm: Communicator) -> None:
    """Count a new group, and raise if a member has given its description another place."""
    prefix = group_of(comm).job.derive_key(f"order of groups {ranks}".encode()).hex()
    prefix, made = _made.setdefault(dist.group.WORLD, {}).setdefault(ranks, (prefix, []))
    made.append(description)
    if description == compat.NO_DESCRIPTION:
        return
    own = [len(made), made[-_SHOWN:]]
    key, theirs = f"allsum/{prefix}/{description}/{made.count(description)}", own
    with suppress(RuntimeError):  # The store's host need not be a member, and may have exited.
        theirs = json.loads(compat.default_store().compare_set(key, "", json.dumps(own)))
    if theirs[0] != len(made):
        raise MismatchError(
            f"new_group(group_desc={description!r}) is group number {len(made)} of the ranks "
            f"{list(ranks)} here, but number {theirs[0]} on another of them. The latest here are "
            f"{own[1]}, and there {theirs[1]}. Call new_group in the same order on every rank."
        )
