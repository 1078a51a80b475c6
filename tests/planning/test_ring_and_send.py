import itertools
import math
import random
from collections import Counter

import networkx
import pytest
from planning.reference import capacities, random_network

from allsum.network import Link, Network, load_network
from allsum.planning import best_ring, plan, plan_send, ring_rate
from allsum.plans import verify


@pytest.mark.parametrize("shape", ["ring:8", "cycle:8", "line:8", "hypercube:3", "star:8"])
def test_a_ring_fills_one_link(shape):
    assert plan(shape, algorithm="ring").rate == pytest.approx(125e6 * 8 / 14)


@pytest.mark.parametrize("shape", ["torus:5x5", "torus:4x4x4", "hypercube:5", "cycle:9"])
def test_neighbours_in_the_ring_share_a_link_where_they_can(shape):
    network, order = load_network(shape), best_ring(shape)
    assert sorted(order) == list(range(len(network.ranks)))
    assert set(itertools.pairwise([*order, order[0]])) <= network.arcs.keys()


@pytest.mark.parametrize("seed", range(6))
def test_the_ring_is_as_fast_as_any_order(seed):
    rng = random.Random(seed)
    speeds = {pair: rng.uniform(1, 10) for pair in itertools.permutations(range(6), 2)}
    links = tuple(Link(*pair, speed, duplex=False) for pair, speed in speeds.items())
    widest = max(
        min(speeds[pair] for pair in itertools.pairwise((0, *order, 0)))
        for order in itertools.permutations(range(1, 6))
    )
    assert ring_rate(Network(tuple("abcdef"), links)) >= widest * 0.6 * (1 - 1e-12)


@pytest.mark.parametrize("collective", ["all-reduce", "all-gather", "reduce", "broadcast"])
def test_ring_plans_are_valid_and_carry_the_true_bound(collective):
    for seed in range(8):
        network = random_network(seed)
        verdict = verify(plan(network, collective, root=1, algorithm="ring"))
        assert verdict.problems == ()
        assert verdict.tree_bound == pytest.approx(plan(network, collective, root=1).rate)


@pytest.mark.parametrize("seed", range(30))
def test_a_send_is_a_maximum_flow(seed):
    network = random_network(seed, max_ranks=10)
    routes = plan_send(network, 0, 1)
    hosts, capacity = network.hosts, capacities(network)
    if hosts[0] == hosts[1]:
        assert routes == [(math.inf, (0, hosts[0], 1))]
        return
    graph = networkx.DiGraph((*arc, {"capacity": speed}) for arc, speed in capacity.items())
    most = networkx.maximum_flow_value(graph, hosts[0], hosts[1])
    assert sum(rate for rate, _ in routes) == pytest.approx(most)
    loads = Counter()
    for rate, route in routes:
        assert (route[0], route[-1]) == (0, 1)
        loads.update({(hosts[a], hosts[b]): rate for a, b in itertools.pairwise(route)})
    assert all(a == b or load <= capacity[a, b] * (1 + 1e-9) for (a, b), load in loads.items())


def test_a_send_takes_the_shortest_routes():
    assert [route for _, route in plan_send("complete:4", 0, 1)] == [(0, 1), (0, 2, 1), (0, 3, 1)]
