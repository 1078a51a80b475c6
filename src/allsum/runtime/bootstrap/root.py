"""How rank 0 opens the rendezvous, and how the others find it."""

import asyncio
import contextlib
import errno
import json
import os
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from allsum.errors import InputError
from allsum.runtime import system
from allsum.runtime.bootstrap.launchers import Address, LaunchInfo, is_numeric, no_address
from allsum.runtime.bootstrap.torch_store import TorchStore
from allsum.runtime.transport import sockets
from allsum.runtime.transport.handshake import AuthError, Hello
from allsum.runtime.transport.interfaces import list_interfaces
from allsum.settings import Settings

_ATTEMPT_S = 25.0
_FIRST_PAUSE_S_PER_RANK, _LONGEST_PAUSE_S = 0.0005, 0.1
_KEY = "allsum/rendezvous"
_INFERRED_NAME_S = 30.0  # How long a host name that no user gave may take to resolve.
# With this number in its hello, a rank asks where rank 0 is. The answer is an address padded with
# spaces, or only spaces from rank 0 itself.
_WHERE, _ANSWER_BYTES = 1, 64
_ANNOUNCE_S = 0.2

Admit = Callable[[Hello, socket.socket], None]


class TakenError(InputError):
    """Something else listens where rank 0 should."""


class Venue:
    """One launch's meeting place. `trouble` says why the last attempt to enter failed."""

    def __init__(
        self, launch: LaunchInfo, settings: Settings, fail: Callable[[BaseException], None]
    ) -> None:
        self._launch, self._place, self._settings = launch, launch.place, settings
        self._secret = settings.token or launch.job.encode()
        self._fail = fail
        self._asked_for = ""
        self.trouble = "it has not answered"

    def __str__(self) -> str:
        if isinstance(self._place, tuple):
            return " or ".join(f"{host}:{port}" for host, port in self._place)
        return "a socket on this machine" if isinstance(self._place, str) else "the job's store"

    async def host(self, admit: Admit) -> None:
        """Admit ranks until cancelled."""
        if not isinstance(self._place, tuple | str):
            return await self._host_through(self._place, admit)
        try:
            if isinstance(self._place, str):
                server = sockets.listen_locally(self._place)
            else:
                server = await _listen_at(self._place)
        except OSError as error:
            system.raise_if_exhausted(error)
            kind = TakenError if error.errno == errno.EADDRINUSE else InputError
            raise kind(f"rank 0 cannot listen at {self}: {error.strerror}") from None
        await self._admit_at(server, admit)

    async def redirect(self) -> None:
        """Until cancelled, lead the ranks that call at a machine without rank 0 on to rank 0.

        A rank on that machine listens there, and answers with the address that rank 0 calls from.
        """
        addresses = self._place
        assert isinstance(addresses, tuple)
        while self._launch.rank == 0:  # Repeatedly, as the listener may belong to the last init().
            (await self._keep_trying(lambda: self._dial_any(addresses))).close()
            await asyncio.sleep(_ANNOUNCE_S)
        address = b""

        def answer(hello: Hello, connection: socket.socket) -> None:
            nonlocal address
            with connection:
                if hello.source == 0:
                    address = connection.getpeername()[0].removeprefix("::ffff:").encode()
                elif address:
                    connection.send(address.ljust(_ANSWER_BYTES), system.NO_SIGNAL)

        with sockets.listen_everywhere(addresses[0][1]) as server:
            await sockets.accept(server, self._secret, self._launch.size, answer, self._fail)

    async def enter(self, patient: bool = True) -> socket.socket:
        """Return a connection to rank 0, trying until it is there. Else try once."""
        return await self._keep_trying(self._try_to_enter, patient)

    async def _keep_trying(
        self, attempt: Callable[[], Awaitable[socket.socket]], patient: bool = True
    ) -> socket.socket:
        began = time.monotonic()
        # Every try of every early rank takes a core that rank 0 may be waiting for.
        pause = min(_FIRST_PAUSE_S_PER_RANK * self._launch.size, _LONGEST_PAUSE_S)
        while True:
            try:
                return await attempt()
            except (OSError, EOFError, AuthError) as error:
                system.raise_if_exhausted(error)
                overdue = self._launch.inferred and time.monotonic() - began > _INFERRED_NAME_S
                if overdue and isinstance(error, socket.gaierror):
                    name = f"{self._launch.inferred}, {str(self).rpartition(':')[0]}"
                    raise no_address(f"{name}, does not resolve ({error.strerror})") from None
                self.trouble = str(error) or "it has not answered"
                # What a store names may be left from an earlier job, and will be replaced.
                final = isinstance(error, AuthError) and isinstance(self._place, tuple | str)
                if final or not patient:
                    raise InputError(
                        f"what listens at {self} is not this job's rank 0: {self.trouble}. Use "
                        "another port, or set the same ALLSUM_TOKEN on every rank"
                    ) from None
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE_S)

    async def _admit_at(self, server: socket.socket, admit: Admit) -> None:
        def answer_and_admit(hello: Hello, connection: socket.socket) -> None:
            if hello.lane == _WHERE:
                with contextlib.suppress(OSError):  # Whoever reads from it finds out.
                    connection.send(b" " * _ANSWER_BYTES, system.NO_SIGNAL)
            admit(hello, connection)

        with server:
            size = self._launch.size
            await sockets.accept(server, self._secret, size, answer_and_admit, self._fail)

    async def _host_through(self, store: TorchStore, admit: Admit) -> None:
        """Listen on this machine only, until a rank says that it cannot reach us there."""
        name = sockets.random_name()
        notice: dict[str, Any] = {"name": name, "secret": os.urandom(16).hex()}
        self._secret = self._settings.token + notice["secret"].encode()
        server = sockets.listen_locally(name)
        nearby = asyncio.create_task(self._admit_at(server, admit))
        try:
            store.set(_KEY, json.dumps(notice).encode())
            while not store.poll(f"{_KEY}/{name}"):
                await asyncio.sleep(0.01)
            own = list_interfaces(self._settings.interfaces)
            hosts = [*self._settings.advertised, *(i.address for i in own if not i.link_local)]
            with sockets.listen_in_range(sockets.listen_everywhere, self._settings.ports) as server:
                notice["addresses"] = [(host, server.getsockname()[1]) for host in hosts]
                store.set(_KEY, json.dumps(notice).encode())
                await self._admit_at(server, admit)
        finally:
            await sockets.cancel(nearby)
            server.close()

    async def _try_to_enter(self) -> socket.socket:
        if isinstance(self._place, str):
            return await self._dial(socket.AF_UNIX, system.local_address(self._place))
        if isinstance(self._place, tuple):
            if self._launch.inferred:
                return await self._dial_and_follow(self._place)
            return await self._dial_any(self._place)
        posted = self._place.poll(_KEY)
        if not posted:
            raise ConnectionError("it has not arrived")
        notice = json.loads(posted)
        self._secret = self._settings.token + notice["secret"].encode()
        try:
            return await self._dial(socket.AF_UNIX, system.local_address(notice["name"]))
        except (ConnectionRefusedError, FileNotFoundError):
            if self._asked_for != notice["name"]:
                self._asked_for = notice["name"]
                self._place.set(f"{_KEY}/{notice['name']}", b"remote")
        return await self._dial_any(notice.get("addresses", ()))

    async def _dial_and_follow(self, addresses: tuple[Address, ...]) -> socket.socket:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(await self._dial_any(addresses, _WHERE))
            if not (moved := (await sockets.receive_exactly(connection, _ANSWER_BYTES)).strip()):
                stack.pop_all()
                return connection
        return await self._dial_any([(moved.decode(), addresses[0][1])])

    async def _dial(self, family: int, address: Any, number: int = 0) -> socket.socket:
        connection, hello = socket.socket(family), Hello(self._launch.rank, 0, number)
        return await sockets.dial(connection, address, self._secret, hello, _ATTEMPT_S, _ATTEMPT_S)

    async def _dial_any(self, addresses: Iterable[Address], number: int = 0) -> socket.socket:
        """Try all at once, so that an address that leads nowhere delays nobody."""
        found = [entry for address in addresses for entry in await _resolve(address)]
        if len(found) == 1:
            return await self._dial(*found[0], number)
        attempts = [asyncio.create_task(self._dial(*entry, number)) for entry in found]
        failure: Exception = ConnectionError("it has published no address")
        winner = None
        try:
            for attempt in asyncio.as_completed(attempts):
                try:
                    return (winner := await attempt)
                except (OSError, EOFError, AuthError) as error:
                    system.raise_if_exhausted(error)
                    failure = failure if isinstance(failure, AuthError) else error
            raise failure
        finally:
            await sockets.cancel(*attempts)
            for task in attempts:
                if not task.cancelled() and not task.exception() and task.result() is not winner:
                    task.result().close()


async def _resolve(address: Address) -> list[tuple[int, Any]]:
    """Return each family and numeric address."""
    if is_numeric(address[0]):
        return [(socket.AF_INET, tuple(address))]
    found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    return [(entry[0], entry[4]) for entry in found]


async def _listen_at(addresses: tuple[Address, ...]) -> socket.socket:
    host, port = addresses[0]
    alone = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    # A name may resolve late, or to loopback here and to a real address elsewhere.
    numeric = len(addresses) == 1 and (is_numeric(host) or ":" in host)
    if alone or numeric or host == "localhost":
        try:
            found = await _resolve(addresses[0])
            return sockets.listen(*min(found, key=lambda each: each[0] != socket.AF_INET))
        except OSError as error:
            # An address that is not ours may be translated on its way here.
            if not isinstance(error, socket.gaierror) and error.errno != errno.EADDRNOTAVAIL:
                raise
    return sockets.listen_everywhere(port)
