"""Delays and impairs cables. Such a cable is cut in two, and the cut ends meet in a splice.

The splice is a bridge with netem on both ports where that will do, and else the native delay
line. It comes after the sender's shaper, so a frame that it loses has still taken its time.
"""

import errno
import random
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from allsum._core.emulator import DelayLine, Treatment
from allsum.lab.emulator.emulation import Emulation, Impairment
from allsum.lab.emulator.layout import Cable, Port

# A veth adds about this much by itself, so a shorter latency is as good as emulated.
_NEGLIGIBLE_LATENCY_SECONDS = 50e-6
_MIN_HOLD_SECONDS = 0.001
_HELD_FOR_FRAMES = 4
_NETEM_HANDLE = 0x10000
_NETEM_LIMIT_FRAMES = 1 << 20  # It counts what is in flight; the shaper bounds that.
_LINK_EVENTS = 1  # RTMGRP_LINK
_UP, _CARRIER = 0x1, 0x10000
_LINK_EVENT = struct.Struct("=20xiI")  # The index and flags of an ifinfomsg, after its header.


def cut_end(port: Port) -> str:
    """Return the name of the interface at which what `port` sends reaches the splice."""
    return f"cut{port.link}s{port.side}"


def netem_options(latency: float, impairment: Impairment) -> dict[str, float]:
    """Return the arguments for pyroute2, which takes microseconds and percentages."""
    return {
        "delay": round(latency * 1e6),
        "loss": 100 * impairment.loss,
        "duplicate": 100 * impairment.duplicate,
        "limit": _NETEM_LIMIT_FRAMES,
    }


class Splices:
    """All splices of a network. They are in the namespace of the thread that calls."""

    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        impairment = emulation.impairment
        # netem reorders by hurrying frames, which needs a latency, and pyroute2 gives it no seed.
        self._try_netem = impairment.seed is None and not (
            impairment.reorder or impairment.spare_tcp
        )
        self._line: DelayLine | None = None
        self._partners: dict[int, int] = {}
        self._events: socket.socket | None = None

    def impairment(self, port: Port) -> Impairment:
        """Return what happens to the frames that `port` sends."""
        return self._emulation.impairment if port.lossy else Impairment()

    def needed(self, cable: Cable) -> bool:
        """Say whether `cable` must be cut."""
        return any(
            port.latency > _NEGLIGIBLE_LATENCY_SECONDS or self.impairment(port) for port in cable
        )

    def join(self, netlink: Any, cable: Cable) -> None:
        """Join the cut ends of `cable`."""
        near, far = (socket.if_nametoindex(cut_end(port)) for port in cable)
        self._partners |= {near: far, far: near}
        for index in (near, far):
            netlink.link("set", index=index, state="up")
        if self._try_netem:
            self._try_netem = self._join_by_netem(netlink, cable, near, far)
        if not self._try_netem:
            self._line = self._line or DelayLine()
            self._line.join(near, far, *(self._treatment(port, cable) for port in cable))

    def start(self) -> None:
        """Carry frames, once every cable is up."""
        if self._line:
            self._line.start()
        if self._partners:
            self._events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
            self._events.bind((0, _LINK_EVENTS))

    def mirror_carriers(self) -> None:
        """From now on, pass a loss of carrier across the cut. Starts a thread: fork first."""
        if self._events:
            threading.Thread(target=self._mirror, args=[self._events], daemon=True).start()

    def overflowed(self) -> int:
        """Return how many frames the delay line lost without being asked to."""
        return self._line.overflowed() if self._line else 0

    def _join_by_netem(self, netlink: Any, cable: Cable, near: int, far: int) -> bool:
        try:
            for port, leaving in zip(cable, (far, near), strict=True):
                options = netem_options(port.latency, self.impairment(port))
                netlink.tc("add", "netem", leaving, _NETEM_HANDLE, **options)
        except NetlinkError as error:
            if error.code != errno.ENOENT:
                raise
            return False
        name = f"splice{cable[0].link}"
        netlink.link("add", ifname=name, kind="bridge", br_mcast_snooping=0, state="up")
        for index in (near, far):
            netlink.link("set", index=index, master=socket.if_nametoindex(name))
            netlink.brport("set", index=index, learning=0)
        return True

    def _treatment(self, port: Port, cable: Cable) -> Treatment:
        chances = self.impairment(port)
        frame_seconds = self._emulation.mtu / min(end.bandwidth for end in cable)
        hold = max(_MIN_HOLD_SECONDS, _HELD_FOR_FRAMES * frame_seconds)
        seed = random.Random(f"{chances.seed or 0} {port.link} {port.side}").getrandbits(64)
        return Treatment(
            latency=float(port.latency),
            loss=chances.loss,
            duplicate=chances.duplicate,
            reorder=chances.reorder,
            hold=hold,
            seed=seed,
            spare_tcp=chances.spare_tcp,
        )

    def _mirror(self, events: socket.socket) -> None:
        lowered: set[int] = set()
        with IPRoute() as netlink:
            while True:
                with suppress(OSError, NetlinkError):
                    index, flags = _LINK_EVENT.unpack_from(events.recv(1 << 16))
                    partner = self._partners.get(index)
                    if partner is None or index in lowered or not flags & _UP:
                        continue
                    if bool(flags & _CARRIER) == (partner in lowered):
                        lowered ^= {partner}
                        state = "down" if partner in lowered else "up"
                        netlink.link("set", index=partner, state=state)
