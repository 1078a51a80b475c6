"""A cluster made of copies of one machine."""

from dataclasses import replace

from allsum.errors import InputError
from allsum.network.draft import Draft
from allsum.network.model import check_size
from allsum.network.units import counted, format_bandwidth


def join_copies(draft: Draft) -> None:
    """Replace the draft with `--machines` copies of it, whose ports all meet at one switch."""
    count, ports = draft.options.machines, draft.ports or _port_for_each_rank(draft)
    names, ranks, switches = draft.names, draft.ranks, draft.switches
    machines, links = draft.machines, draft.links
    used = [*ranks, *switches, *machines]
    check_size(count * len(used) + 1, count * (len(links) + len(ports)))
    draft.names, draft.ranks, draft.switches, draft.machines, draft.links = [], [], [], {}, []
    network = draft.switch("network")
    for copy in range(count):
        new = {node: draft.node(f"m{copy}/{names[node]}") for node in used}
        draft.ranks += (new[node] for node in ranks)
        draft.switches += (new[node] for node in switches)
        for machine, members in machines.items():
            draft.machines[new[machine]] = tuple(new[rank] for rank in members)
        draft.links += (replace(x, source=new[x.source], target=new[x.target]) for x in links)
        for node, bandwidth in ports:
            draft.link(new[node], network, bandwidth)
    total = format_bandwidth(sum(bandwidth for _, bandwidth in ports))
    draft.assume(
        f"the {count} machines meet at one switch that never blocks, "
        f"each through {counted(len(ports), 'port')} of {total} in all"
    )


def _port_for_each_rank(draft: Draft) -> list[tuple[int, float]]:
    if draft.options.nic is None:
        raise InputError(
            "--machines joins copies through their NICs, and none is listed; "
            "--nic 400Gbit/s would give each rank one"
        )
    draft.assume("no NIC is listed, so each rank has one of its own")
    return [(rank, draft.options.nic) for rank in draft.ranks]
