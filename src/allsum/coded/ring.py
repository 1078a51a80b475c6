"""The `Ring`: coded collectives on a communicator."""

import logging
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from allsum._core import coded as native
from allsum.coded import multicast
from allsum.coded.model import ALL_GATHER, ALL_TO_ALL, Schedule
from allsum.coded.program import compile_program
from allsum.coded.schedules import RingLayout
from allsum.coded.transfer import transfer
from allsum.coded.values import RaggedValues, Rows, arrays_of, bytes_of, canonical_bytes, describe
from allsum.errors import Error, InputError, MismatchError
from allsum.runtime.agreement import abort_on_error, share
from allsum.runtime.arrays import Array, parted
from allsum.runtime.calls import Call
from allsum.runtime.communicator import Communicator, group_of
from allsum.runtime.group import Group

T = TypeVar("T")

_log = logging.getLogger("allsum")
_TRANSPORTS = ("auto", "multicast", "tcp")


@dataclass(frozen=True, slots=True)
class Traffic:
    """What one rank's call sent and received."""

    broadcast_bytes: int = 0
    """The schedule's packets, each once: the communication load times the value size."""
    datagram_bytes: int = 0
    """All that it multicast, with allsum's headers, reports and repairs, but not UDP's and IP's."""
    repaired: int = 0
    """Datagrams sent again."""
    ignored: int = 0
    """Datagrams received and dropped: duplicates, and those of other calls, rings or senders."""
    link_bytes: int = 0
    """The values received over the communicator's links, because multicast was not used."""


class Ring:
    """A communicator's ranks as a ring, on which a broadcast reaches `distance` ranks each way.

    There are as many files as ranks, and each is mapped by `load` ranks. Every rank makes the ring,
    and then the same calls in the same order. Errors and the time-out are the communicator's.

    `placement` is "cyclic", or "spread", which favours all-to-all. `coded=False` runs the uncoded
    baseline. `torus=(rows, columns)` lays the ranks out row by row, for all-gather alone.
    `transport` is "multicast", "tcp", or "auto": multicast if it works, else TCP with a warning.
    """

    def __init__(
        self,
        comm: Communicator,
        load: int = 1,
        distance: int = 1,
        *,
        placement: str = "cyclic",
        coded: bool = True,
        torus: tuple[int, int] | None = None,
        transport: str = "auto",
    ) -> None:
        if not isinstance(comm, Communicator):
            raise InputError(f"Ring takes what allsum.init() returns, not {type(comm).__name__}")
        if not isinstance(transport, str) or transport not in _TRANSPORTS:
            raise InputError(f"the transport must be auto, multicast or tcp, not {transport!r}")
        layout = RingLayout.read(comm.size if torus is None else torus, load, distance, placement)
        medium = layout.medium
        if torus is not None and (medium.rows == 1 or medium.nodes != comm.size):
            raise InputError(f"torus must be the (rows, columns) of {comm.size} ranks, not {torus}")
        self._comm, self._layout, self._coded = comm, layout, bool(coded)
        placed = self.schedule(ALL_GATHER)
        self._held, self._files = placed.held, placed.files(comm.rank)
        self._programs: dict[str, native.CoderProgram] = {}
        self._channel: native.Channel | None = None
        self._transport, self._needs_multicast = "tcp", transport == "multicast"
        self._traffic, self._lock, self._closed = Traffic(), threading.RLock(), False

        load, distance, coded = layout.load, medium.distance, self._coded
        options = f"{load=}, {distance=}, {placement=}, {coded=}"
        options += f", torus=({medium.rows}, {medium.columns})" * (medium.rows > 1)
        names = share(self._group, f"Ring({options}, {transport=})", [secrets.randbits(24)])
        self._name = f"ring {names[0, 0]:06x}"
        if transport != "tcp" and layout.load < comm.size:
            self._open()
        elif transport != "tcp":
            self._transport = "none"

    @property
    def files(self) -> tuple[int, ...]:
        """The files that this rank maps. The first has the rank's own number."""
        return self._files

    @property
    def transport(self) -> str:
        """How values travel: "multicast", "tcp", or "none" if every rank maps every file."""
        return self._transport

    @property
    def traffic(self) -> Traffic:
        """What this rank's last call sent and received."""
        return self._traffic

    def schedule(self, collective: str) -> Schedule:
        """Return what "all-gather" or "all-to-all" broadcasts on this ring."""
        return self._layout.schedule(collective, self._coded)

    def all_gather(self, values: Mapping[int, ArrayLike]) -> Array:
        """Return every file's value, in an array of shape `(size, *shape)`.

        `values` holds the value of each of `files`. Ranks that map one file must give equal bits.
        """
        arrays = arrays_of("all_gather", values, self._files)
        return self._collect(ALL_GATHER, arrays, 1, arrays[0].shape)

    def all_to_all(self, values: Mapping[int, ArrayLike]) -> Array:
        """Return `y`, in which `y[f]` is file f's value for this rank.

        `values[f][j]` is for rank j. Ranks that map one file must give equal bits.
        """
        arrays, size = arrays_of("all_to_all", values, self._files), self._comm.size
        parted("all_to_all", arrays[0], size)
        return self._collect(ALL_TO_ALL, arrays, size, arrays[0].shape[1:])

    def map_reduce(
        self, map: Callable[[int], Sequence[Any] | Array], reduce: Callable[[list[Any]], T]
    ) -> T:
        """Map this rank's files, shuffle, and return `reduce` of every file's value for this rank.

        `map(f)` returns a value for each rank, and the same ones wherever it runs. Values are
        bytes, or arrays whose first axes may differ in length. `reduce` gets them in file order.
        """
        if not callable(map) or not callable(reduce):
            raise InputError("map_reduce takes two functions: map(file) and reduce(values)")
        self._prepare(ALL_TO_ALL)
        size = self._comm.size
        values = RaggedValues.read({file: map(file) for file in self._files}, size)
        with self._lock:
            label = f"{self._name}'s map_reduce of {values}"
            longest = int(share(self._group, label, [values.longest]).max())
            packed = self.all_to_all({file: values.pack(file, longest) for file in self._files})
        return reduce([values.unpack(row) for row in packed])

    def close(self) -> None:
        """Close the sockets, as dropping the ring does. It waits for no other rank."""
        with self._lock:
            self._channel, self._closed = None, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<allsum.coded.Ring of {self._comm.size}: load {self._layout.load}, "
            f"distance {self._layout.medium.distance}, transport {self._transport}>"
        )

    @property
    def _group(self) -> Group:
        return group_of(self._comm)  # Not kept, since `replan()` replaces it.

    def _open(self) -> None:
        self._channel, self._transport = None, "tcp"
        try:
            with abort_on_error(self._group):
                self._channel = multicast.open_channel(
                    self._group, self._comm.rank, self._layout.medium
                )
            self._transport = "multicast"
        except multicast.NoMulticastError as cause:
            if self._needs_multicast:
                self._closed = True
                raise Error(f"the coded ring cannot use multicast: {cause}") from None
            self._warn(f"{cause}. Values go over the TCP links, where coding saves nothing")

    def _warn(self, text: str) -> None:
        if self._comm.rank == 0:
            _log.warning("allsum: coded ring: %s", text)

    def _prepare(self, collective: str) -> native.CoderProgram:
        if self._closed:
            raise InputError("the ring has been closed; make a new one")
        if collective not in self._programs:
            schedule = self.schedule(collective)
            self._programs[collective] = compile_program(schedule, self._comm.rank)
        return self._programs[collective]

    def _collect(
        self, collective: str, arrays: list[Array], targets: int, shape: tuple[int, ...]
    ) -> Array:
        comm, dtype = self._comm, arrays[0].dtype
        with self._lock:
            program = self._prepare(collective)
            given = [canonical_bytes(array, targets) for array in arrays]
            out = np.empty((comm.size, *shape), dtype)
            wanted = bytes_of(out, comm.size)
            deadline, self._traffic = time.monotonic() + comm.timeout, Traffic()
            label = f"{self._name}'s {collective} of {describe(dtype, arrays[0].shape)}"
            needed = wanted.size > 0 and len(given) < comm.size
            with abort_on_error(self._group):
                self._check_copies(label, given)
                if needed and not self._broadcast(program, given, wanted, deadline):
                    self._use_links(label, collective, given[0], wanted)
        for file, rows in zip(self._files, given, strict=True):
            wanted[file] = rows[comm.rank % targets]
        return out

    def _check_copies(self, label: str, given: list[Rows]) -> None:
        """Check that the ranks' calls match, and their copies of each value, as decoding needs."""
        copied = len(given) > 1
        sums = share(self._group, label, [zlib.crc32(rows.data) if copied else 0 for rows in given])
        ranks = np.arange(len(sums))
        files = np.stack([self._layout.medium.shift(ranks, file) for file in self._held], 1)
        for rank, place in np.argwhere(sums != sums[files, 0])[:1].tolist():
            file = files[rank, place]
            raise MismatchError(
                f"ranks {file} and {rank} both map file {file}, but their values for it differ. "
                "Coding needs the same bits from both, so make the map deterministic. Nothing was "
                "broadcast, and the ring still works."
            )

    def _broadcast(
        self, program: native.CoderProgram, given: list[Rows], wanted: Rows, deadline: float
    ) -> bool:
        """Return whether multicast delivered every value."""
        if self._channel is None:
            return False
        delivered = transfer(self._group, self._channel, program, given, wanted, deadline)
        self._traffic = Traffic(*self._channel.counts())
        if not delivered:
            self._warn("multicast stalled, so this call starts again over the TCP links")
            self._open()
        return delivered

    def _use_links(self, label: str, collective: str, own: Rows, wanted: Rows) -> None:
        """Each rank sends its own file's values, uncoded, by the communicator's plans."""
        rank, size = self._comm.rank, len(wanted)
        if collective == ALL_GATHER:
            call = Call("all_gather", own[0], wanted, label=label, internal=True)
            received = size - 1
        else:
            holders = {(rank - file) % size for file in self._held}
            parts = [row[:0] if target in holders else row for target, row in enumerate(own)]
            out = [row[:0] if file in self._files else row for file, row in enumerate(wanted)]
            call = Call("all_to_all", parts, out, label=label, uneven=True, internal=True)
            received = size - len(holders)
        self._group.native.run(call)
        self._traffic = replace(self._traffic, link_bytes=received * wanted.shape[1])
