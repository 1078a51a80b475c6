"""Predicts the time of the exchange, with or without data riding on it. Pure."""

from collections.abc import Sequence

from allsum.network import Network
from allsum.network.graph import Graph
from allsum.planning.shortest import PathsFrom
from allsum.plans.routes import RouteArrays, RouteTable
from allsum.plans.simulator import wires_for
from allsum.plans.traffic import arc_latencies
from allsum.runtime.programs.check_schedule import Step, group_members, steps_for
from allsum.runtime.routing.table import RoutingTable

_SIGNATURE_BYTES = 24
_AT_ONCE = -1


class ExchangeSimulator:
    """`network` is the one that `routing` gives for `members`."""

    def __init__(self, routing: RoutingTable, members: Sequence[int], network: Network) -> None:
        groups = group_members(routing, members)
        steps = {rank: [*steps_for(rank, *groups), Step()] for rank in members}
        # A gate opens when a member is ready for a step. Its last stands for the end.
        gates = [(rank, index) for rank in members for index in range(len(steps[rank]))]
        gate_of = {gate: number for number, gate in enumerate(gates)}
        awaited = {
            (operand, rank): gate_of[rank, index + 1]
            for rank, index in gates
            for operand in steps[rank][index].operands
        }
        graph, table = Graph.of(network), RouteTable()
        member_of = {rank: member for member, rank in enumerate(members)}
        # As the routing routes: by the fewest relays, then the widest and the shortest way.
        ties = graph.capacity.min() / graph.capacity + 1e-3 * arc_latencies(network)
        prices = (graph.heads < graph.host_count) + 1e-3 * ties
        self._messages = [(gate - 1, gate, _AT_ONCE) for (_, i), gate in gate_of.items() if i]
        for source, rank in enumerate(members):
            paths = PathsFrom(graph, prices, graph.vertices[source])
            for index, step in enumerate(steps[rank]):
                for other in step.sends:
                    target = member_of[other]
                    route = table.add(graph.route(source, paths.to(graph.vertices[target]), target))
                    self._messages.append((gate_of[rank, index], awaited[rank, other], route))
        self._gates = len(gates)
        self._wires = wires_for(network, graph, RouteArrays.of(graph, table.routes()))

    def seconds(self, value_bytes: int) -> float:
        """Return the time that it takes if each message holds so many bytes of data."""
        size_bytes = _SIGNATURE_BYTES + value_bytes
        return self._wires.time_messages(self._gates, self._messages, size_bytes)
