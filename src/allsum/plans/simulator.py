"""How long the executor takes to run a plan. docs/simulator.md describes the model."""

from numbers import Real

import numpy as np

from allsum._core import simulator as native
from allsum.errors import InputError
from allsum.network import Network
from allsum.network.documents import show
from allsum.network.graph import Floats, Graph
from allsum.plans.chunking import ChunkRule
from allsum.plans.forest import Edges, Runs
from allsum.plans.model import Plan
from allsum.plans.routes import RouteArrays
from allsum.plans.traffic import arc_latencies

MAX_SIZE_BYTES = 1 << 62
# Every frame is followed while the frames cross no more arcs than this in all.
MOST_CROSSINGS = 500_000
_ELEMENT_BYTES = 4


def simulate(plan: Plan, size_bytes: int) -> float:
    """Return the seconds that a call on a buffer of `size_bytes` takes, from a common start."""
    return Simulator(plan).seconds(size_bytes)


class Simulator:
    """Simulates one plan at any number of sizes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._wires = wires_for(plan.network, plan.graph, plan.route_arrays)
        self._rule = ChunkRule.of(plan)
        self._ends = np.cumsum([0.0, *plan.rates]) / plan.nominal_rate
        if plan.paths:
            routes = np.array([path.route for path in plan.paths], dtype=np.int32)
            each = np.arange(len(routes), dtype=np.int32)
            self._roots = plan.route_arrays.sources[routes]
            self._phases = _table(None), _table(Runs(each, routes, each * 0 - 1, each, each + 1))
        else:
            self._roots = plan.forest.roots.astype(np.int32)
            self._phases = _table(plan.forest.reduce), _table(plan.forest.broadcast)

    def seconds(self, size_bytes: int, *, most_crossings: float = MOST_CROSSINGS) -> float:
        """Return what `simulate` does. Past `most_crossings`, frames are added up, not followed."""
        if not (isinstance(size_bytes, Real) and 0 <= size_bytes <= MAX_SIZE_BYTES):
            raise InputError(f"the size {show(size_bytes)} is not from 0 to 2**62 bytes")
        # Those who send in a gather see only their own part.
        parts = len(self.plan.network.ranks) if self.plan.collective == "gather" else 1
        slices, call_bytes = self._slices(size_bytes), int(size_bytes) // parts
        return self._wires.time_forest(
            slices, self._roots, *self._phases, self._rule, call_bytes, most_crossings
        )

    def _slices(self, size_bytes: int) -> Floats:
        """Slices hold whole elements, so a short buffer leaves some trees idle."""
        count = -(-size_bytes // _ELEMENT_BYTES)
        ends: Floats = np.round(self._ends * float(count)) * _ELEMENT_BYTES
        return np.diff(ends)


def wires_for(network: Network, graph: Graph, routes: RouteArrays) -> native.Wires:
    """Return the routes as the native simulator takes them."""
    relays = np.full(graph.size, -1, dtype=np.int32)
    relays[: graph.host_count] = [ranks[0] for ranks in graph.members]
    return native.Wires(
        len(network.ranks),
        graph.capacity,
        arc_latencies(network),
        relays[graph.heads],
        routes.sources,
        routes.targets,
        routes.offsets,
        routes.arcs,
    )


def _table(runs: Runs | None) -> Edges:
    if runs is None:
        return np.empty((0, 4), dtype=np.int32)
    return np.stack([runs.route, runs.step, runs.first, runs.stop], axis=1, dtype=np.int32)
