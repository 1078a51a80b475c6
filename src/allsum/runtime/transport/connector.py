"""Makes a rank's connections during start-up, in whichever direction gets through."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple

from allsum import errors
from allsum.runtime import system
from allsum.runtime.transport import sockets, tcp
from allsum.runtime.transport.handshake import AuthError, Hello
from allsum.runtime.transport.out_of_band import OutOfBand

PATIENCE_S = 10.0
_HANDSHAKE_S = 30.0
_LISTED_FAILURES = 200
_PENDING_PER_RANK = 64
_TURNS = 4

Key = tuple[int, int]  # The peer, and a number that both ends use for the connection.


class Dial(NamedTuple):
    """Where to connect to and, if it matters, from."""

    target: str
    port: int
    source: str = ""
    device: str = ""

    def __str__(self) -> str:
        return f"{self.target} port {self.port}" + (f" from {self.source}" if self.source else "")


class ConnectRequest(NamedTuple):
    """One end of a connection to be made. `first` is true at just one of the two."""

    dial: Dial
    first: bool


class Failure(NamedTuple):
    """A dial that failed. `silent` means that nothing came back, not even a refusal."""

    source: int
    target: int
    number: int
    text: str
    silent: bool


class Connector:
    """Owns a rank's connections until they are taken. `grace_s` is ample for any live path.

    `connections` holds those that are established, by the key that both ends know them by.
    """

    def __init__(self, oob: OutOfBand, secret: bytes, grace_s: float, keep_bbr: bool) -> None:
        self.oob, self.grace_s = oob, grace_s
        self.connections: dict[Key, socket.socket] = {}
        self._rank, self._secret, self._keep_bbr = oob.rank, secret, keep_bbr
        self._arrivals: dict[Key, socket.socket] = {}
        self._arrived = asyncio.Event()
        self._owned: set[socket.socket] = set()

    @contextlib.asynccontextmanager
    async def serving(self, server: socket.socket) -> AsyncIterator[None]:
        """Admit peers. At the end, close every connection that has not been taken."""
        secret, expected = self._secret_of(self._rank), _PENDING_PER_RANK * self.oob.size
        door = self.oob.spawn(sockets.accept(server, secret, expected, self._admit, self.oob.fail))
        try:
            yield
        finally:
            for connection in self._owned:
                connection.close()
            self._owned.clear()
            await sockets.cancel(door)
            for connection in self._arrivals.values():
                connection.close()

    def take(self, key: Key) -> socket.socket:
        """Hand an established connection over."""
        self._owned.remove(self.connections[key])
        return self.connections.pop(key)

    async def attempt(
        self, dials: Mapping[Key, Dial], patience_s: float, handshake_s: float = _HANDSHAKE_S
    ) -> tuple[dict[Key, socket.socket], list[Failure]]:
        """Dial all at once. The keys must be new: one is never dialled twice."""
        sockets.make_room_for(len(self._owned) + 2 * len(dials))
        work = [
            asyncio.create_task(self._dial(key, dial, patience_s, handshake_s))
            for key, dial in dials.items()
        ]
        try:
            outcomes = dict(zip(dials, await asyncio.gather(*work), strict=True))
        finally:
            await sockets.cancel(*work)
        made = {key: each for key, each in outcomes.items() if not isinstance(each, Failure)}
        return made, [each for each in outcomes.values() if isinstance(each, Failure)]

    async def collect(self, key: Key) -> socket.socket:
        """Return a connection that the peer says it has made."""
        while key not in self._arrivals:
            self._arrived.clear()
            await self._arrived.wait()
        return self._keep(self._arrivals.pop(key))

    async def establish(
        self, wishes: Mapping[Key, ConnectRequest], *, proved: bool = False
    ) -> None:
        """Make these connections, unless they exist. Every rank calls it, and all raise alike.

        Each is tried briefly in both directions, then patiently. The brief tries are left out if
        the first direction is `proved` to work.
        """
        sockets.make_room_for(len(self._owned) + len(wishes))
        history = []
        for turn in range(_TURNS // 2 if proved else 0, _TURNS):
            left = {key: wish for key, wish in wishes.items() if key not in self.connections}
            history.append(await self._take_turn(left, turn))
            if not history[-1]:
                return
        forth, back = history[-2:]
        broken = {(each.target, each.source, each.number // _TURNS) for each in back}
        forth = [each for each in forth if (*each[:2], each.number // _TURNS) in broken]
        raise unreachable("some ranks cannot connect", forth + back)

    async def _take_turn(self, wishes: Mapping[Key, ConnectRequest], turn: int) -> list[Failure]:
        """Return everyone's failures. The claim names the turn, so a late dial does no harm."""
        claimed = {(peer, _TURNS * number + turn): (peer, number) for peer, number in wishes}
        dials = {
            claim: wishes[key].dial
            for claim, key in claimed.items()
            if wishes[key].first == (turn % 2 == 0)
        }
        made, own = await self.attempt(dials, self.grace_s if turn < _TURNS // 2 else PATIENCE_S)
        failures = [Failure(*each) for some in await self.oob.gather(own) for each in some]
        failed = {(each.source, each.number) for each in failures if each.target == self._rank}
        for claim in claimed.keys() - dials.keys() - failed:
            made[claim] = await self.collect(claim)
        self.connections |= {claimed[claim]: connection for claim, connection in made.items()}
        return failures

    def _secret_of(self, acceptor: int) -> bytes:
        """Each rank's differs, so that reaching another at the same address proves nothing."""
        return hmac.digest(self._secret, b"rank %d" % acceptor, "sha256")

    def _admit(self, claim: Hello, connection: socket.socket) -> None:
        key = claim.source, claim.lane
        if key in self._arrivals:
            return connection.close()
        tcp.acknowledge_at_once(connection)  # The peer may be about to try a full packet.
        self._arrivals[key] = connection
        self._arrived.set()

    def _keep(self, connection: socket.socket) -> socket.socket:
        self._owned.add(connection)
        connection.setblocking(False)
        if not self._keep_bbr:
            tcp.avoid_bbr(connection)
        return connection

    async def _dial(
        self, key: Key, dial: Dial, patience_s: float, handshake_s: float
    ) -> socket.socket | Failure:
        peer, number = key
        try:
            connection, address = _prepare(dial)
            secret, claim = self._secret_of(peer), Hello(self._rank, peer, number)
            await sockets.dial(connection, address, secret, claim, patience_s, handshake_s)
        except (OSError, EOFError, AuthError) as error:
            system.raise_if_exhausted(error)
            text = f"{dial}: {getattr(error, 'strerror', None) or str(error) or 'no answer'}"
            return Failure(self._rank, peer, number, text, isinstance(error, TimeoutError))
        return self._keep(connection)


def _prepare(dial: Dial) -> tuple[socket.socket, tuple[Any, ...]]:
    """Return a socket bound to its end of the path, and the address of the other end."""
    if not dial.target:
        raise ConnectionError("its machine has shown no address but loopback")
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(sockets.family_of(dial.target)))
        if dial.device:
            system.bind_to_device(connection, dial.device)
        if dial.source:
            connection.bind(_address(dial.source, 0, dial.device))
        target = _address(dial.target, dial.port, dial.device)
        on_failure.pop_all()
    return connection, target


def _address(host: str, port: int, device: str) -> tuple[Any, ...]:
    if device and host.startswith("fe80:"):
        return host, port, 0, socket.if_nametoindex(device)
    return host, port


def unreachable(
    headline: str, failures: Sequence[Failure], ranks: Sequence[int] = ()
) -> errors.PeerError:
    """Return the error that lists each pair, address and system error."""
    listed = sorted({(each.source, each.target, each.text) for each in failures})
    lines = [f"  rank {source} to rank {target}: {text}" for source, target, text in listed]
    if len(lines) > _LISTED_FAILURES:
        lines[_LISTED_FAILURES:] = [f"  and {len(lines) - _LISTED_FAILURES} more"]
    advice = (
        "Where a firewall is in the way, open a range of ports and name it in ALLSUM_PORTS. "
        "See also ALLSUM_INTERFACES and ALLSUM_ADVERTISE."
    )
    culprits = ranks or sorted({rank for each in listed for rank in each[:2]})
    return errors.PeerError("\n".join([f"{headline}:", *lines, advice]), culprits)
