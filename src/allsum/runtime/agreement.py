"""How allsum's own protocols agree on a value, or fail on every rank.

These calls run in order with the user's, and `completed_calls` does not count them. Each has a
label that says what it is for. Ranks whose labels differ raise `MismatchError`.
"""

import json
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allsum.errors import Error
from allsum.runtime.calls import Call, PendingCall
from allsum.runtime.group import Group


def share(group: Group, label: str, numbers: Sequence[int]) -> NDArray[np.int64]:
    """Return every rank's numbers, as a row for each rank."""
    own = np.array(numbers, np.int64)
    rows = np.empty((len(group.members), len(own)), np.int64)
    group.native.run(Call("all_gather", own, rows, label=label, internal=True))
    return rows


def start_max(group: Group, label: str, x: NDArray[Any], timeout_s: float) -> PendingCall:
    """Begin to replace `x` by the maximum of every rank's."""
    call = Call("all_reduce", x, x, op="max", label=label, internal=True, timeout=timeout_s)
    return group.native.start(call)


@contextmanager
def abort_on_error(group: Group, known_to_all: Container[BaseException] = ()) -> Iterator[None]:
    """Abort the group if this rank alone leaves the block by an exception, such as Ctrl-C."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Error) and error not in known_to_all:
            group.native.abort(error)
        raise


def broadcast_json(group: Group, label: str, value: Any, root: int = 0) -> Any:
    """Return the root's value."""
    return _move_json(
        group, value, lambda x: Call("broadcast", x, x, root=root, label=label, internal=True)
    )


def send_json(group: Group, value: Any, peer: int) -> None:
    """Send a value to `recv_json`, in a group on which the user sends no messages."""
    _move_json(group, value, lambda x: Call("send", x, peer=peer))


def recv_json(group: Group, peer: int) -> Any:
    """Return the next value that `peer` sends."""
    return _move_json(group, None, lambda x: Call("recv", None, x, peer=peer))


def _move_json(group: Group, value: Any, call: Callable[[NDArray[Any]], Call]) -> Any:
    """Make one call for the length and one for the text. Both overwrite a receiver's own."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    length = np.array([len(text)], np.int64)
    group.native.run(call(length))
    text = np.resize(text, length[0])
    group.native.run(call(text))
    return json.loads(text.tobytes())
