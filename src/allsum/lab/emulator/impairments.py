"""Adds latency, loss, duplication and reordering to links.

Such a link is two veth pairs, whose middle ends the native delay line joins. That comes after the
sender's shaper, so a lost frame has still used its share of the bandwidth.
"""

import random
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from allsum._core.emulator import DelayLine, DelayOptions
from allsum.lab.emulator.emulation import Emulation, Impairment
from allsum.lab.emulator.layout import VethEnd, VethPair

# A veth adds about this much by itself, so a shorter latency needs no emulation.
_NEGLIGIBLE_LATENCY_SECONDS = 50e-6
_MIN_HOLD_SECONDS = 0.001
_HELD_FOR_FRAMES = 4
_LINK_EVENTS = 1  # RTMGRP_LINK
_UP, _CARRIER = 0x1, 0x10000
_LINK_EVENT = struct.Struct("=20xiI")  # The index and flags of an ifinfomsg, after its header.


def middle_end(port: VethEnd) -> str:
    """Return the name of the interface at which what `port` sends is delayed."""
    return f"mid{port.link}s{port.side}"


class ImpairedLinks:
    """The impaired links of a network. Their middle ends are in the calling thread's namespace."""

    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        self._line = DelayLine()
        self._other_end: dict[int, int] = {}
        self._events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)

    def impairment(self, port: VethEnd) -> Impairment:
        """Return what happens to the frames that `port` sends."""
        return self._emulation.impairment if port.lossy else Impairment()

    def needed(self, cable: VethPair) -> bool:
        """Say whether `cable` has a latency or an impairment."""
        return any(
            port.latency > _NEGLIGIBLE_LATENCY_SECONDS or self.impairment(port) for port in cable
        )

    def join(self, netlink: Any, cable: VethPair) -> None:
        """Join the middle ends of `cable`."""
        near, far = (socket.if_nametoindex(middle_end(port)) for port in cable)
        self._other_end |= {near: far, far: near}
        for index in (near, far):
            netlink.link("set", index=index, state="up")
        self._line.join(near, far, *(self._delay_options(port, cable) for port in cable))

    def start(self) -> None:
        """Carry frames, once every cable is up."""
        if self._other_end:
            self._line.start()
            self._events.bind((0, _LINK_EVENTS))

    def propagate_carriers(self) -> None:
        """From now on, pass a loss of carrier between middle ends. Starts a thread: fork first."""
        if self._other_end:
            threading.Thread(target=self._propagate, daemon=True).start()

    def overflowed(self) -> int:
        """Return how many frames the delay line lost without being asked to."""
        return self._line.overflowed()

    def _delay_options(self, port: VethEnd, cable: VethPair) -> DelayOptions:
        chances = self.impairment(port)
        frame_seconds = self._emulation.mtu / min(end.bandwidth for end in cable)
        hold = max(_MIN_HOLD_SECONDS, _HELD_FOR_FRAMES * frame_seconds)
        seed = random.Random(f"{chances.seed or 0} {port.link} {port.side}").getrandbits(64)
        return DelayOptions(
            latency=float(port.latency),
            loss=chances.loss,
            duplicate=chances.duplicate,
            reorder=chances.reorder,
            hold=hold,
            seed=seed,
            spare_tcp=chances.spare_tcp,
        )

    def _propagate(self) -> None:
        taken_down: set[int] = set()
        with IPRoute() as netlink:
            while True:
                with suppress(OSError, NetlinkError):
                    index, flags = _LINK_EVENT.unpack_from(self._events.recv(1 << 16))
                    other = self._other_end.get(index)
                    if other is None or index in taken_down or not flags & _UP:
                        continue
                    if bool(flags & _CARRIER) == (other in taken_down):
                        taken_down ^= {other}
                        state = "down" if other in taken_down else "up"
                        netlink.link("set", index=other, state=state)
