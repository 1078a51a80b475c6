"""A maximum flow to one sink, split into paths."""

import math
from collections.abc import Iterator

from allsum.cancellation import check_cancelled
from allsum.network.graph import Floats, Graph
from allsum.plans.cheapest import native_graph


def flow_paths(
    graph: Graph, capacity: Floats, supply: Floats, sink: int
) -> Iterator[tuple[int, float, list[int]]]:
    """Send each vertex's `supply` to `sink`, and yield the paths: source, amount and arcs."""
    flow: list[float] = native_graph(graph).max_flow(capacity, supply, sink).tolist()
    leaving = graph.arcs_leaving(graph.capacity > 0)

    def take(arcs: list[int], limit: float) -> float:
        amount = min(limit, *(flow[arc] for arc in arcs))
        for arc in arcs:
            flow[arc] -= amount
        return amount

    for source, left in enumerate(supply.tolist()):
        check_cancelled()
        passed, arcs = [source], list[int]()
        while left > supply[source] * 1e-12:
            arc, head = max(leaving[passed[-1]], key=lambda step: flow[step[0]])
            if flow[arc] <= 0:
                if not arcs:
                    break
                take(arcs[-1:], math.inf)  # Rounding has left a dead end.
            elif head == sink:
                amount = take([*arcs, arc], left)
                left -= amount
                yield source, amount, [*arcs, arc]
            elif head in passed:
                take([*arcs[passed.index(head) :], arc], math.inf)
            else:
                passed.append(head)
                arcs.append(arc)
                continue
            passed, arcs = [source], []
