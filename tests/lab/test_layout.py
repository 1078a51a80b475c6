import json
import random
from itertools import pairwise

import pytest

from allsum.lab.emulator.layout import lay_out
from allsum.lab.job import Cluster, Emulation
from allsum.network import Link, Machine, Network, load_network


def random_network(seed):
    """A one-way cycle through every node, so that all is reachable, and random links on top."""
    generator = random.Random(seed)
    ranks, switches = generator.randint(2, 6), generator.randint(0, 5)
    nodes = generator.sample(range(ranks + switches), ranks + switches)
    pairs = list(zip(nodes, nodes[1:] + nodes[:1], strict=True))
    pairs += [generator.sample(nodes, 2) for _ in range(generator.randint(0, 12))]
    links = tuple(
        Link(*pair, generator.choice([1e6, 2e6, 1e7]), duplex=generator.random() < 0.7)
        for pair in pairs
    )
    names = [f"n{node}" for node in range(ranks + switches)]
    return Network(tuple(names[:ranks]), links, tuple(names[ranks:]))


def trace(layout, source, destination):
    """Forward a packet as the kernel would. Return the (link, sender) of each hop."""
    ports = {(port.link, port.node): port for cable in layout.cables for port in cable}
    across = {a: b for cable in layout.cables for a, b in (cable, cable[::-1])}
    owners = {str(port.address.ip): port for port in ports.values() if port.address}
    node, hops = source, []
    while node != destination:
        if node in layout.addresses:
            wanted = layout.addresses[destination]
            (route,) = [route for route in layout.routes[node] if route.destination == wanted]
            link, gateway = route.link, owners[route.gateway]
            assert gateway.address.network == ports[link, node].address.network
        else:
            link = layout.forwarding[node][gateway.mac]
        assert (link, node) not in hops
        hops.append((link, node))
        arrival = across[ports[link, node]]
        assert arrival.address is None or arrival == gateway
        node = arrival.node
    return hops


@pytest.mark.parametrize("seed", range(30))
def test_every_host_reaches_every_other_along_the_links_directions(seed):
    network = random_network(seed)
    layout = lay_out(network)
    for source in layout.addresses:
        for destination in layout.addresses:
            for index, sender in trace(layout, source, destination):
                assert network.links[index].duplex or network.links[index].source == sender


@pytest.mark.parametrize("seed", range(30))
def test_subnets_and_addresses_ascend_in_the_order_of_the_links(seed):
    layout = lay_out(random_network(seed))
    addresses = [port.address for cable in layout.cables for port in cable if port.address]
    subnets = list(dict.fromkeys(address.network for address in addresses))
    assert all(a.broadcast_address < b.network_address for a, b in pairwise(subnets))
    for subnet in subnets:
        inside = [address.ip for address in addresses if address.network == subnet]
        assert inside == list(subnet.hosts())[: len(inside)]


def test_routes_avoid_a_slow_cable():
    links = (Link(0, 1, 1e6), Link(0, 2, 1e7), Link(2, 1, 1e7))
    assert trace(lay_out(Network(("a", "b", "c"), links)), 0, 1) == [(1, 0), (2, 2)]


def test_destinations_spread_over_equal_uplinks():
    edge = [Link(rank, 4 + rank // 2, 1e7) for rank in range(4)]
    core = [Link(leaf, spine, 1e7) for leaf in (4, 5) for spine in (6, 7)]
    layout = lay_out(Network(tuple("abcd"), (*edge, *core), ("l0", "l1", "s0", "s1")))
    assert sum(not near.broadcast for near, _ in layout.cables) == 1
    assert trace(layout, 0, 2)[1] != trace(layout, 0, 3)[1]


def test_ranks_of_a_machine_share_a_host_and_need_no_cable():
    links = (Link(0, 2, 1e9), Link(3, 1, 1e7))
    network = Network(("a", "b", "c"), links, machines=(Machine("m", (0, 2)),))
    assert [near.link for near, _ in lay_out(network).cables] == [1]
    ranks = Cluster(6, Emulation(network)).ranks(["true"])
    assert [rank.host[-1] for rank in ranks] == list("112211")
    assert [rank.variables["LOCAL_RANK"] for rank in ranks] == list("010123")
    assert [rank.variables["LOCAL_WORLD_SIZE"] for rank in ranks] == list("442244")


def test_ranks_are_told_the_network_unless_it_is_hidden_or_set(monkeypatch):
    def told(**options):
        cluster = Cluster(3, Emulation(network, **options))
        return cluster.ranks(["true"])[0].variables.get("ALLSUM_NETWORK")

    network = load_network("ring:3")
    monkeypatch.delenv("ALLSUM_NETWORK", raising=False)
    assert load_network(json.loads(told())) == network
    assert told(hidden=True) is None
    monkeypatch.setenv("ALLSUM_NETWORK", "")
    assert told() is None
