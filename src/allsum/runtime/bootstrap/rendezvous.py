"""The meeting at which a job's ranks exchange what they need to connect.

Everyone holds a connection to rank 0 until all are connected, so a rank that dies or errs
meanwhile is named to the others at once. Messages are JSON, each after its length.
"""

import asyncio
import contextlib
import json
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from allsum import errors
from allsum.runtime import system
from allsum.runtime.bootstrap.launchers import LaunchInfo, job_identity
from allsum.runtime.bootstrap.root import TakenError, Venue
from allsum.runtime.fault_messages import name_ranks
from allsum.runtime.transport import sockets
from allsum.runtime.transport.handshake import Hello
from allsum.runtime.transport.out_of_band import Decide, OutOfBand
from allsum.settings import Settings

T = TypeVar("T")

_MAX_MESSAGE_BYTES = 256 << 20
_ROLL_CALL_S = 0.7


def _encode(message: dict[str, Any]) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return len(body).to_bytes(4, "little") + body


class _Connection:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._writing = asyncio.Lock()

    async def send(self, message: dict[str, Any]) -> None:
        await self.write(_encode(message))

    async def write(self, encoded: bytes) -> None:
        """A peer that has gone is noticed by whoever reads from it."""
        with contextlib.suppress(OSError):
            async with self._writing:
                await asyncio.get_running_loop().sock_sendall(self.socket, encoded)

    async def receive(self) -> dict[str, Any]:
        """Raise `EOFError` for anything but a well-formed message."""
        try:
            length = int.from_bytes(await sockets.receive_exactly(self.socket, 4), "little")
            if length > _MAX_MESSAGE_BYTES:
                raise EOFError
            message = json.loads(await sockets.receive_exactly(self.socket, length))
        except (OSError, ValueError, RecursionError) as error:
            system.raise_if_exhausted(error)
            raise EOFError from error
        if not isinstance(message, dict):
            raise EOFError
        return message


class Meeting(OutOfBand):
    """One rank's end of the rendezvous."""

    def __init__(self, launch: LaunchInfo, settings: Settings, timeout: float) -> None:
        self.rank, self.size = launch.rank, launch.size
        self._venue, self._timeout = Venue(launch, settings, self.fail), timeout
        self._redirects, self._exhausted = launch.redirects, False
        self._identity = {} if settings.token else job_identity()
        self._failure: asyncio.Future[errors.Error] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[Any]] = []
        self._connections: list[_Connection] = []

    def round_trip_s(self) -> float:
        from allsum.runtime.transport.tcp import TcpInfo

        remote = [each.socket for each in self._connections if each.socket.family != socket.AF_UNIX]
        return TcpInfo.of(remote[0]).round_trip_s if remote and self.rank else 0.0

    def own_address(self) -> str | None:
        for connection in self._connections:
            if connection.socket.family != socket.AF_UNIX:
                address: str = connection.socket.getsockname()[0].removeprefix("::ffff:")
                if not address.startswith("127.") and address != "::1":
                    return address
        return None

    async def _open(self) -> None:
        raise NotImplementedError

    async def _find_the_late(self) -> None:
        """See to it that the failure is set."""
        raise NotImplementedError

    async def _spread(self, error: errors.Error) -> None:
        raise NotImplementedError

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        self._tasks.append(task := super().spawn(work))
        return task

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, errors.Error):
            cause, named = error, system.exhaustion_error(error, self.rank)
            self._exhausted |= named is not None
            message = f"rank {self.rank} failed during start-up: {error!r}"
            error = named or errors.PeerError(message, [self.rank])
            error.__cause__ = cause
        if not self._failure.done():
            self._failure.set_result(error)

    def _late(self, ranks: list[int], detail: str) -> None:
        message = f"start-up timed out after {self._timeout:g} s: {name_ranks(ranks)} {detail}"
        self.fail(errors.TimeoutError(message, ranks))

    async def _hold(self, agenda: Callable[["Meeting"], Awaitable[T]]) -> T:
        async def attend() -> T:
            if self._redirects:
                self.spawn(self._venue.redirect())
            await self._open()
            return await agenda(self)

        work: asyncio.Task[T] = self.spawn(attend())
        try:
            ends: list[asyncio.Future[Any]] = [work, self._failure]
            await asyncio.wait(ends, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
            if work.done() and not work.exception():
                return work.result()
            if not work.done() and not self._failure.done():
                await self._find_the_late()
            error = await self._failure
            await self._spread(error)
            raise error
        finally:
            while running := [task for task in self._tasks if not task.done()]:
                await sockets.cancel(*running)  # The door may admit one more as it closes.
            for connection in self._connections:
                connection.socket.close()


class _Host(Meeting):
    async def _open(self) -> None:
        self._guests: dict[int, _Connection] = {}
        self._items: dict[int, Any] = {}
        self._present: set[int] = set()
        self._calling_roll = False
        self._expected, self._told = self.size - 1, 0
        self._news = asyncio.Event()
        self._door = self.spawn(self._venue.host(self._admit))

    def _admit(self, _: Hello, connection: socket.socket) -> None:
        self._connections.append(guest := _Connection(connection))
        self.spawn(self._serve(guest))

    async def _serve(self, guest: _Connection) -> None:
        rank = None
        try:
            hello = await guest.receive()
            if refusal := self._check_identity(hello.get("job", {})):
                await guest.send(_encode_error(refusal))
                await guest.receive()  # Closing on unread data would reset the connection.
                return guest.socket.close()
            rank = self._enrol(hello, guest)
            self.spawn(self._tell_failure(guest))
            while True:
                self._hear(rank, message := await guest.receive())
                if self._exhausted and "error" in message:  # Make room to tell the next rank.
                    return guest.socket.close()
        except EOFError:
            # A rank that tried several addresses drops the spare connections unused.
            if rank is not None:
                self.fail(errors.PeerError(f"rank {rank} died during start-up", [rank]))

    def _check_identity(self, theirs: dict[str, str]) -> errors.InputError | None:
        """Refuse a rank of another job. One that no launcher started has nothing to compare."""
        ours = self._identity
        shared = ours.keys() & theirs.keys()
        if (shared or not ours or not theirs) and all(ours[key] == theirs[key] for key in shared):
            self._identity = ours | theirs
            return None
        own, other = (" ".join(map("=".join, each.items())) for each in (ours, theirs))
        return errors.InputError(
            f"the rank 0 at {self._venue} belongs to another job: it has {own}, and this rank has "
            f"{other}. Use another port, or, if they are one job, set the same ALLSUM_TOKEN on "
            "every rank"
        )

    def _enrol(self, hello: dict[str, Any], guest: _Connection) -> int:
        rank, size = hello.get("rank"), hello.get("size")
        if not isinstance(rank, int) or not isinstance(size, int) or not 0 <= rank < size:
            raise EOFError
        self._expected = max(self._expected, size - 1)
        if size != self.size:
            cause = f"rank {rank} was told of {size} ranks, but rank 0 of {self.size}"
            self.fail(errors.InputError(f"{cause}; give all the same size"))
        elif rank == 0 or rank in self._guests:
            self.fail(errors.InputError(f"two processes were told that they are rank {rank}"))
        else:
            self._guests[rank] = guest
        return rank

    def _hear(self, rank: int, message: dict[str, Any]) -> None:
        self._present.add(rank)
        if "item" in message:
            self._items[rank] = message["item"]
            self._news.set()
        elif "error" in message:
            self.fail(_decode_error(message))
        elif "late" in message:
            self._timeout = min(self._timeout, message["late"])
            self.spawn(self._find_the_late())

    async def _tell_failure(self, guest: _Connection) -> None:
        await guest.send(_encode_error(await asyncio.shield(self._failure)))
        self._told += 1

    async def gather_scatter(self, item: Any, decide: Decide, *, last: bool = False) -> Any:
        self._items[0] = item
        while len(self._items) < self.size or self._failure.done():
            await self._news.wait()
            self._news.clear()
        answers = decide([self._items.pop(rank) for rank in range(self.size)])
        if last:
            # First, so that a rank that starts its next job at once finds no stale door.
            await sockets.cancel(self._door)
        # Often all get the same answer, which may be long.
        distinct = {id(answer): answer for answer in answers}
        encoded = {key: _encode({"answer": each, "last": last}) for key, each in distinct.items()}
        guests = self._guests.items()
        await asyncio.gather(*(guest.write(encoded[id(answers[rank])]) for rank, guest in guests))
        return answers[0]

    async def _find_the_late(self) -> None:
        # Several ranks may time out at once, and a second roll call would wipe the first's answers.
        if self._calling_roll:
            return
        self._calling_roll = True
        if missing := [rank for rank in range(1, self.size) if rank not in self._guests]:
            return self._late(missing, f"did not come to {self._venue}")
        self._present.clear()
        for guest in self._guests.values():
            self.spawn(guest.send({"roll call": True}))
        await asyncio.sleep(_ROLL_CALL_S)
        if silent := sorted(self._guests.keys() - self._present):
            return self._late(silent, "stopped answering")
        self._late([rank for rank in range(self.size) if rank not in self._items], "did not finish")

    async def _spread(self, error: errors.Error) -> None:
        clock = asyncio.get_running_loop().time
        until = clock() + (5.0 if self._exhausted else _telling_s(error))
        while self._told < self._expected and clock() < until and not self._door.done():
            await asyncio.sleep(0.005)


class _Guest(Meeting):
    async def _open(self) -> None:
        self._rounds: asyncio.Queue[Any] = asyncio.Queue()
        self._connections.append(host := _Connection(await self._venue.enter(self.rank != 0)))
        await host.send({"rank": self.rank, "size": self.size, "job": self._identity})
        self.spawn(self._listen(host))

    async def _listen(self, host: _Connection) -> None:
        message: dict[str, Any] = {}
        while not message.get("last"):
            try:
                message = await host.receive()
            except EOFError:
                raise errors.PeerError("rank 0 died during start-up", [0]) from None
            if "error" in message:
                raise _decode_error(message)
            if "answer" in message:
                self._rounds.put_nowait(message["answer"])
            else:
                await host.send({"here": True})

    async def gather_scatter(self, item: Any, decide: Decide, *, last: bool = False) -> Any:
        await self._connections[0].send({"item": item})
        return await self._rounds.get()

    async def _find_the_late(self) -> None:
        if not self._connections:
            return self._late([0], f"was not found at {self._venue}: {self._venue.trouble}")
        self.spawn(self._connections[0].send({"late": self._timeout}))
        await asyncio.wait([self._failure], timeout=2 * _ROLL_CALL_S)
        self._late([0], "stopped answering")

    async def _spread(self, error: errors.Error) -> None:
        """Tell rank 0, and stay until it has closed: a new start must not meet its old door."""
        await sockets.cancel(*self._tasks)
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_telling_s(error) + 0.5):
                for host in self._connections:
                    await host.send(_encode_error(error))
                    # Not as messages: the reader may have been cancelled in the middle of one.
                    while await asyncio.get_running_loop().sock_recv(host.socket, 1 << 16):
                        continue


def _telling_s(error: errors.Error) -> float:
    """Return how long rank 0 stays to tell late ranks why the job will not start."""
    return {errors.InputError: 5.0, errors.PeerError: 1.0}.get(type(error), 0.1)


async def meet(
    launch: LaunchInfo,
    settings: Settings,
    timeout: float,
    agenda: Callable[[Meeting], Awaitable[T]],
) -> T:
    """Run `agenda` on every rank. If it fails or is late anywhere, all raise the same error."""
    if launch.rank != 0:
        return await _Guest(launch, settings, timeout)._hold(agenda)
    try:
        return await _Host(launch, settings, timeout)._hold(agenda)
    except TakenError as taken:
        # If another rank 0 is there, it must hear of us, so that its whole job is told.
        try:
            await _Guest(launch, settings, min(timeout, 2))._hold(agenda)
        except errors.Error as error:
            if str(error).startswith("two processes"):
                raise error from None
        raise errors.InputError(f"{taken}. Use another port") from None


def _encode_error(error: errors.Error) -> dict[str, Any]:
    kinds = (errors.TimeoutError, errors.PeerError)
    kind = next((kind.__name__ for kind in kinds if isinstance(error, kind)), "InputError")
    return {"error": kind, "message": str(error), "ranks": getattr(error, "ranks", [])}


def _decode_error(message: dict[str, Any]) -> errors.Error:
    if message["error"] == "InputError":
        return errors.InputError(message["message"])
    kind = errors.TimeoutError if message["error"] == "TimeoutError" else errors.PeerError
    return kind(message["message"], message["ranks"])
