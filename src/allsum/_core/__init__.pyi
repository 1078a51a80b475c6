"""The native core. Ranks are the whole job's; `root` and `peer` count a group's members."""

from collections.abc import Callable, Sequence, Set
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from allsum._core.tls import Session
from allsum.errors import Error

_LaneId: TypeAlias = tuple[int, int, int]
_Operand: TypeAlias = NDArray[Any] | complex | np.generic  # A number's reduction is returned.

def create_machine_memory(ranks: int, /) -> int: ...
def allocate_shared(size_bytes: int, /) -> NDArray[np.uint8] | None:
    """Return memory from this process's heap, or None if ordinary memory does as well."""

def whole_number(name: str, value: Any) -> int:
    """Return a rank, tag or key as an int of 64 bits, or raise `InputError` that uses `name`."""

class Fault:
    """Why a group failed. csrc/faults/fault.h says which fields each cause fills."""

    @property
    def cause(
        self,
    ) -> Literal[
        "died", "link lost", "left", "aborted", "timeout", "mismatch", "exhausted", "closed"
    ]: ...
    @property
    def ranks(self) -> list[int]: ...
    @property
    def reason(self) -> str: ...
    @property
    def during(self) -> str: ...
    @property
    def sides(self) -> list[str]: ...
    @property
    def labels(self) -> list[str]: ...
    @property
    def absent(self) -> list[int]: ...
    @property
    def seconds(self) -> float: ...

class Call:
    """The arguments of one collective or message."""

    def __init__(
        self,
        collective: str,
        input: Any = None,
        output: Any = None,
        *,
        dtype: str | None = None,
        op: str = "sum",
        root: int = 0,
        peer: int | None = None,
        tag: int = 0,
        label: str | None = None,
        shape: tuple[int, ...] | None = None,
        uneven: bool = False,
        internal: bool = False,
        timeout: float = 0.0,
        compress: str | None = None,
        errors: Any = None,
    ) -> None:
        """Check the arguments that do not depend on the group, or raise `InputError`.

        collective: The name of the `Communicator` method, such as "all_reduce" or "recv".
        input, output: Buffers as in csrc/python/buffers.h. A side that is not used is ignored.
        dtype: A name such as "float32". An unknown one can be moved, but not reduced. The default
            is the type of the NumPy arrays, or else "bytes".
        peer: The other end of a message. None receives from any rank.
        label: What the call is for. All ranks must give the same; `Fault.labels` reports each.
        shape: That of one part. Ranks must agree on it, but for axes of length 1 and the first axis
            of uneven parts, and a flat shape matches any. A reduction defaults to its array's.
        compress: A lossy codec, "bf16" or "int8".
        errors: A contiguous buffer like the input of a lossy all_reduce. Wherever this rank rounds
            a value, it stores there what was lost.
        uneven: The parts of an all_to_all may differ in length.
        internal: The call is not the user's, and `completed` does not count it.
        timeout: Seconds. Unless it is positive, the group's is used.
        """

    @property
    def collective(self) -> str: ...

class _Hooks(Protocol):
    def plan(self, group: Group, key: int, /) -> None:
        """Hand out the programs: a collective's at any time, a message's before returning."""
    def stop_planning(self) -> None: ...
    def error(self, fault: Fault, /) -> BaseException: ...
    def warn(self, fault: Fault, /) -> None: ...

class ConnectionCounters:
    """Read-only. csrc/transport/connection.h describes the fields."""

    from_kernel: bool
    delivered: int
    received: int
    unsent: int
    unacknowledged: int
    segment_bytes: int
    packets_in: int
    packets_early: int
    round_trip_s: float
    busy_s: float
    refused_s: float

def tcp_counters(socket: int, /) -> ConnectionCounters:
    """Return the kernel's counters of a TCP socket, or raise `OSError`."""

class MachineMemory:
    """Maps the memory from `create_machine_memory`, and closes its descriptor."""

    def __init__(self, memory: int, ranks: int, local_rank: int) -> None: ...

def fail_at_exit() -> None:
    """Make the process's exit status 1."""

class JobHealth:
    version: int  # Grows with every change.
    gone: set[int]  # Ranks that have closed or died, or were given up.
    proved_gone: set[int]  # Those for which the rank itself, or one on its machine, says so.
    dead: list[int]  # Those that died or were given up, in the order heard.
    lost: set[_LaneId]
    proposals: dict[int, str]  # Each rank's newest, in one recovery.

class Engine:
    def __init__(
        self,
        rank: int,
        size: int,
        *,
        credit_bytes: int,
        io_threads: int = 1,
        cores: float = 1.0,
        spin_s: float,
        yield_s: float,
        yields_within_s: float = ...,
    ) -> None: ...
    def busy_seconds(self) -> list[float]:
        """Return each thread's time of work on large transfers between machines, driver first."""

    def add_lane(
        self,
        transport: str,
        socket: int,
        *,
        hop: int,
        number: int,
        batch_bytes: int,
        relay_window: int,
        first_end: bool,
        key: bytes,
        machine: MachineMemory | None = None,
        local_peer: int = 0,
        tls: Session | None = None,
    ) -> None:
        """Take over a connected socket. csrc/transport/transports.cpp lists the transports."""

    def set_routes(self, routes: Sequence[Sequence[int]], relaying: bool, /) -> None: ...
    def start(self) -> None: ...
    def counters(self) -> dict[tuple[int, int], ConnectionCounters]:
        """Return the counters of each open lane to another machine, by peer and lane number."""

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the engine."""

    def health(self, recovery: int, /) -> JobHealth: ...
    def await_health_change(self, version: int, timeout: float, /) -> None: ...
    def propose(self, recovery: int, proposal: str, /) -> None: ...
    def subscribe(self, call: PendingCall, token: int, /) -> bool:
        """Have `take_completions` return the token when the call ends. False if it has already."""

    def take_completions(self, timeout: float, /) -> list[int]:
        """Wait until some subscribed calls have ended, and return their tokens."""

    def settle(self, group: Group | None, timeout: float) -> bool:
        """Wait until only receives are pending, in one group or in all."""

    def await_no_subgroups(self, timeout: float, /) -> bool: ...
    def await_delivery(self, peers: Sequence[int], timeout: float, *, all_bytes: bool) -> list[int]:
        """Return the peers that still lack our messages, or with `all_bytes` anything we sent."""

    def await_receipts(self, peers: Sequence[int], timeout: float, /) -> list[int]:
        """Wait until `peers` have confirmed relayed messages. Return those that have not."""

    def errors_told(self) -> int:
        """Return how many errors of groups the user has been given so far."""

    def take_loss(
        self, errors_told: int, ranks: Set[int], group: int | None = None
    ) -> Fault | None:
        """Return a fault among `ranks` that may have lost data, unless those errors cover it."""

    def leave(self, world: int, served: Sequence[int], timeout: float, /) -> bool:
        """Close all groups, and relay until `served` have left too. Then say bye.

        Return False if the time passes first, the group `world` fails, or a rank or link is lost.
        """

    def close(self) -> None: ...

class PendingCall:
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool:
        """Do the work on this thread. Return False after `timeout`; raise if the call failed."""

    def await_end(self, timeout: float | None = None) -> bool:
        """Like `wait`, but do not raise for a failure."""

    def failed(self) -> bool: ...
    def error(self) -> BaseException | None:
        """Return the exception to give the user. Use `failed` if the user will not see it."""

    @property
    def peer(self) -> int: ...

class Group:
    """Ranks that make calls together. csrc/engine/group.h describes the arguments."""

    timeout: float
    def __init__(
        self,
        engine: Engine,
        id: int,
        members: Sequence[int],
        needed: Sequence[int],
        avoided: Set[_LaneId],
        schedule: bytes | None,
        hooks: _Hooks,
        timeout: float,
    ) -> None: ...
    def run(self, call: Call, /) -> int:
        """Make the call and wait for it. Return the peer of a message."""

    def start(self, call: Call, /) -> PendingCall: ...
    def hand_out(self, member: int, key: int, program: bytes, /) -> None: ...
    def abort(self, cause: str | BaseException | Fault, /) -> None:
        """Fail the group on every member. A `Fault` from another group is passed on as it is."""

    def close(self) -> None: ...
    @property
    def id(self) -> int: ...
    def completed(self) -> int: ...
    def departed(self) -> list[int]: ...
    def fault(self) -> Fault | None: ...
    def error(self, fault: Fault, /) -> Error:
        """Return the exception to give the user. Closing then does not raise for that fault."""

class NativeCommunicator:
    """Turns a user's arguments into calls of the group that it is bound to."""

    def __init__(self, future: Callable[[PendingCall, Any], object], /) -> None: ...
    def _bind(self, group: Group, /) -> None: ...
    def _submit(self, call: Call, result: Any, wait: bool = True) -> Any:
        """Return `result` once the call is done, or unless `wait`, a future of it."""

    def all_reduce(
        self, x: _Operand, op: str = "sum", *, wait: bool = True, compress: str | None = None
    ) -> Any:
        """Replace `x` by the reduction of every rank's `x`, and return it."""

    def broadcast(self, x: NDArray[Any], root: int = 0, *, wait: bool = True) -> Any:
        """Replace `x` by the root's, and return it. The root's may be read-only."""

    def reduce(self, x: _Operand, root: int = 0, op: str = "sum", *, wait: bool = True) -> Any:
        """Replace the root's `x` by the reduction of every rank's. Return `x`."""

    def _send(self, x: NDArray[Any], dest: int, tag: int, wait: bool = True) -> Any: ...
    def recv(self, x: NDArray[Any], source: int | None, tag: int = 0, *, wait: bool = True) -> Any:
        """Fill `x` with the first message with this tag from `source`, or from anyone if None."""

    def barrier(self, *, wait: bool = True) -> Any:
        """Return when every rank has called it."""
