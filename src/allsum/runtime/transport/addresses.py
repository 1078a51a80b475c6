"""Matches a network's links to the interfaces that its machines really have. Pure: no sockets.

A cable, or a connected set of switches, is a subnet on which all its machines have an address.
Where several subnets would do, those with the fewest other machines come first. Then comes the one
on which the ranks met, and parallel links take the others in ascending order from there. Where none
does, traffic goes to the machine's routed address.
"""

import ipaddress
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from allsum.runtime.routing.paths import Paths
from allsum.runtime.transport.interfaces import Interface

_Subnet = dict[int, list[Interface]]  # By machine.


def match_links(
    paths: Paths,
    machine_of: Sequence[int],
    interfaces: Mapping[int, Sequence[Interface]],
    met_at: Collection[str] = (),
) -> dict[tuple[int, int], Interface]:
    """Return the interface for each (link, host at its end) that has one.

    `met_at` holds the addresses by which the ranks connected to rank 0.
    """
    subnets = _shared_subnets(interfaces)
    met = [
        sum(each.address in met_at for own in subnet.values() for each in own) for subnet in subnets
    ]
    first = met.index(max(met)) if met else 0
    subnets = subnets[first:] + subnets[:first]
    touching = defaultdict(list)
    for index, subnet in enumerate(subnets):
        for machine in subnet:
            touching[machine].append(index)
    uses: Counter[tuple[frozenset[int], int]] = Counter()
    matched = {}
    for ends in _segments(paths):
        machines = [machine_of[paths.ranks_on[host][0]] for _, host in ends]
        wanted = frozenset(machines)
        fitting = [i for i in touching[machines[0]] if wanted <= subnets[i].keys()]
        if len(wanted) == 1 or not fitting:
            continue
        best = min(fitting, key=lambda i: (uses[wanted, i], len(subnets[i]), i))
        uses[wanted, best] += 1
        taken: Counter[int] = Counter()
        for end, machine in zip(ends, machines, strict=True):
            choices = subnets[best][machine]
            matched[end] = choices[taken[machine] % len(choices)]
            taken[machine] += 1
    return matched


def _segments(paths: Paths) -> list[list[tuple[int, int]]]:
    """Return the (link, host) ends of each cable and set of switches, in the order of the links."""
    cables = [[(link, a), (link, b)] for (a, b), links in paths.cables.items() for link in links]
    switched = defaultdict(list)
    for host, attached in paths.switch_links.items():
        for link, switch in attached:
            switched[paths.segment_of(switch)].append((link, host))
    return sorted(sorted(ends) for ends in [*cables, *switched.values()])


def _shared_subnets(interfaces: Mapping[int, Sequence[Interface]]) -> list[_Subnet]:
    subnets: dict[tuple[int, int, int], _Subnet] = defaultdict(lambda: defaultdict(list))
    for machine, own in interfaces.items():
        for interface in sorted(own, key=lambda each: int(ipaddress.ip_address(each.address))):
            subnet = interface.subnet
            key = subnet.version, int(subnet.network_address), interface.prefix
            subnets[key][machine].append(interface)

    def is_real(subnet: _Subnet) -> bool:
        # Every machine has its own docker0, each with the same address.
        addresses = [each.address for own in subnet.values() for each in own]
        return len(subnet) > 1 and len(set(addresses)) == len(addresses)

    return [dict(subnet) for _, subnet in sorted(subnets.items()) if is_real(subnet)]
