"""What a group's first member hands out for each kind and size of call. Pure, but for its log."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from allsum.network import format_bandwidth, format_size
from allsum.network.units import counted
from allsum.planning.selector import Choice, Selector
from allsum.plans import Plan, depth
from allsum.plans.collectives import Collective, find_collective
from allsum.plans.simulator import simulate
from allsum.runtime.programs.inline import ExchangeSimulator
from allsum.runtime.programs.lowering import Lowering, Ride
from allsum.runtime.routing.table import RoutingTable

_log = logging.getLogger("allsum")

# Data rides with no need to plan if it is this little, or takes this long on the slowest link.
_TINY_BYTES, _TINY_S = 256, 30e-6
_TINY_LIMIT_BYTES = 16 << 10
# The exchange's frames take no credit, and are not cut into chunks.
_RIDE_LIMIT_BYTES = 384 << 10
# What the exchange's frames add to a plan that runs beside them.
_BESIDE_S = 100e-6
# No rank knows the whole size of an uneven all-to-all.
_ASSUMED_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Request:
    """All that a choice depends on. Each size class is a power of the square root of two."""

    collective: Collective
    root: int
    part_bytes: int  # The middle of the size class. If `uneven`, of all parts together.
    uneven: bool
    rounds: bool  # It reduces floating-point numbers...
    widens: bool  # ...of 16 bits, which one rank adds in 32.

    @classmethod
    def read(cls, collective: str, key: int) -> "Request":
        """Read what `program_key` in csrc/collectives/program.cpp wrote."""
        root, rounding = key >> 8 & 0xFFFF, key >> 5 & 3
        part_bytes, uneven = round(2 ** ((key >> 24) / 2)), bool(key >> 4 & 1)
        kind = find_collective(collective)
        return cls(kind, root, part_bytes, uneven, rounding > 0, rounding == 2)

    def buffer_bytes(self, members: int) -> int:
        """Return the size as plans count it."""
        if self.uneven:
            return _ASSUMED_BYTES if self.collective.personal else self.part_bytes
        whole = self.collective.name in ("all-reduce", "broadcast", "reduce")
        return self.part_bytes * (1 if whole else members)


class Programs:
    """The programs of one group. The same arguments always give the same ones."""

    def __init__(
        self,
        routing: RoutingTable,
        members: Sequence[int],
        name: str,
        *,
        algorithm: str | None,
        saved: Plan | None,
        reproducible: bool,
    ) -> None:
        self._routing, self._members, self._name = routing, members, name
        self._algorithm, self._saved, self._reproducible = algorithm, saved, reproducible
        self._lock = threading.Lock()
        self._choosers: dict[tuple[str, int], Selector] = {}
        self._lowered: dict[Plan, list[bytes]] = {}

    @cached_property
    def lowering(self) -> Lowering:
        """Knows the group's network."""
        return Lowering(self._routing, self._members)

    def for_request(self, request: Request) -> list[bytes]:
        """Return each member's program. Any thread may ask."""
        in_order = self._reproducible and request.rounds
        ride = Ride.GATHERED if in_order else Ride.FOLDED
        size_bytes = request.buffer_bytes(len(self._members))
        with self._lock:
            choice = self._choose(request, size_bytes, in_order)
            if _log.isEnabledFor(logging.INFO):
                self._tell(request, size_bytes, in_order, choice)
            if choice is None:
                return self.lowering.riding_programs(ride)
            if choice.plan not in self._lowered:
                self._lowered[choice.plan] = self.lowering.programs(choice.plan, in_order=in_order)
            return self._lowered[choice.plan]

    def _choose(self, request: Request, size_bytes: int, in_order: bool) -> Choice | None:
        """Return None if the data should ride on the exchange."""
        network, name, saved = self.lowering.network, request.collective.name, self._saved
        chooser = self._choosers.setdefault(
            (name, request.root), Selector(network, name, request.root)
        )
        if not in_order:
            wanted = network, name, request.root
            if saved and (saved.network, saved.collective, saved.root or 0) == wanted:
                return Choice(saved, simulate(saved, size_bytes))
            if self._algorithm:
                return chooser.forced(self._algorithm, size_bytes)

        value_bytes = self._value_bytes(request, in_order)
        may_ride = not request.uneven and value_bytes <= _RIDE_LIMIT_BYTES
        if may_ride and value_bytes <= self._tiny_bytes:
            return None
        # No call ends before the exchange does, so perhaps no plan can win.
        if may_ride and self._exchange.seconds(value_bytes) <= self._beside(0.0):
            return None
        if in_order:
            choice = chooser.best_in_order(size_bytes, chain=not request.widens)
        else:
            choice = chooser.best(size_bytes)
        rides = may_ride and self._exchange.seconds(value_bytes) <= self._beside(choice.seconds)
        return None if rides else choice

    def _value_bytes(self, request: Request, in_order: bool) -> int:
        """Return the data in each of the exchange's messages, if the call rides."""
        members = len(self._members)
        from_each = in_order or request.collective.name == "all-to-all"
        return request.buffer_bytes(members) * (members if from_each else 1)

    def _beside(self, plan_s: float) -> float:
        return max(plan_s, self._exchange.seconds(0)) + _BESIDE_S

    @cached_property
    def _tiny_bytes(self) -> float:
        slowest = min(link.bandwidth for link in self.lowering.network.links)
        return min(max(slowest * _TINY_S, _TINY_BYTES), _TINY_LIMIT_BYTES)

    @cached_property
    def _exchange(self) -> ExchangeSimulator:
        return ExchangeSimulator(self._routing, self._members, self.lowering.network)

    def _tell(
        self, request: Request, size_bytes: int, in_order: bool, choice: Choice | None
    ) -> None:
        if choice is None:
            how, seconds = "exchange", self._exchange.seconds(self._value_bytes(request, in_order))
        else:
            plan, seconds = choice
            parts = counted(len(plan.paths or plan.trees), "path" if plan.paths else "tree")
            how = f"{plan.algorithm}, {parts} of depth {depth(plan)}"
        _log.info(
            "group %r, %s of about %s: %s, predicted rate %s",
            self._name,
            request.collective.name,
            format_size(size_bytes),
            how,
            format_bandwidth(size_bytes / seconds),
        )
