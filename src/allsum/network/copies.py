"""A cluster made of copies of one machine."""

from dataclasses import replace

from allsum.errors import InputError
from allsum.network.builder import NetworkBuilder
from allsum.network.model import check_size
from allsum.network.units import counted, format_bandwidth


def join_copies(builder: NetworkBuilder) -> None:
    """Replace the network with `machines` copies of it, whose ports all meet at one switch."""
    count, ports = builder.options.machines, builder.ports or _port_for_each_rank(builder)
    names, ranks, switches = builder.names, builder.ranks, builder.switches
    machines, links = builder.machines, builder.links
    used = [*ranks, *switches, *machines]
    check_size(count * len(used) + 1, count * (len(links) + len(ports)))
    builder.names, builder.ranks, builder.switches = [], [], []
    builder.machines, builder.links, builder.ports = {}, [], []
    network = builder.switch("network")
    for copy in range(count):
        new = {node: builder.node(f"m{copy}/{names[node]}") for node in used}
        builder.ranks += (new[node] for node in ranks)
        builder.switches += (new[node] for node in switches)
        for machine, members in machines.items():
            builder.machines[new[machine]] = tuple(new[rank] for rank in members)
        builder.links += (replace(x, source=new[x.source], target=new[x.target]) for x in links)
        for node, bandwidth in ports:
            builder.link(new[node], network, bandwidth)
    total = format_bandwidth(sum(bandwidth for _, bandwidth in ports))
    builder.assume(
        f"the {count} machines meet at one switch that never blocks, "
        f"each through {counted(len(ports), 'port')} of {total} in all"
    )


def _port_for_each_rank(builder: NetworkBuilder) -> list[tuple[int, float]]:
    if builder.options.nic is None:
        raise InputError(
            "`machines` joins copies through their NICs, and none is listed; "
            "`nic='400Gbit/s'` would give each rank one"
        )
    builder.assume("no NIC is listed, so each rank has one of its own")
    return [(rank, builder.options.nic) for rank in builder.ranks]
