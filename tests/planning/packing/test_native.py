"""The native algorithms against NetworkX."""

import itertools
import math
import random

import networkx
import numpy as np
import pytest
from planning.reference import flow_rate, random_network

from allsum.network import Link, Network, load_network
from allsum.network.graph import Graph
from allsum.planning.packing.cuts import tightest_cut
from allsum.planning.packing.dual_bound import DualBound
from allsum.planning.packing.expansion import expand
from allsum.planning.packing.least_squares import finish
from allsum.planning.packing.problems import TreeProblem
from allsum.planning.packing.solution import fit
from allsum.planning.progress import ProgressMonitor
from allsum.planning.task import Task
from allsum.plans import verify
from allsum.plans.bounds import cut_bound
from allsum.plans.cheapest import cheapest_paths, cheapest_trees


def digraph(graph, values):
    result = networkx.DiGraph()
    result.add_weighted_edges_from(zip(graph.tails, graph.heads, values, strict=True))
    return result


def begin(network, collective="all-reduce"):
    task = Task.of(network, collective, 1)
    problem = TreeProblem(task.graph, task.collective, task.root)
    return task, problem, DualBound(problem, tightest_cut(task.graph, task.collective, task.root))


@pytest.mark.parametrize("seed", range(40))
def test_cheapest_paths_and_trees(seed):
    graph = Graph.of(random_network(seed, max_ranks=8))
    # Few values, so that there are many ties and free cycles.
    prices = np.random.default_rng(seed).integers(0, 4, len(graph.capacity)).astype(float)
    distance = dict(networkx.all_pairs_dijkstra_path_length(digraph(graph, prices)))
    hosts = range(graph.host_count)
    expected = [[distance[a][b] for b in hosts] for a in hosts]
    assert cheapest_paths(graph, prices, hosts_relay=True).between_hosts.tolist() == expected
    for root, total in enumerate(cheapest_trees(graph, prices)):
        pairs = itertools.permutations(hosts, 2)
        edges = [(a, b, {"weight": distance[a][b]}) for a, b in pairs if b != root]
        assert total == networkx.minimum_spanning_arborescence(networkx.DiGraph(edges)).size(
            "weight"
        )


@pytest.mark.parametrize("shape", ["torus:6x6,uneven=50", "dragonfly:3x3x4,uneven=20"])
def test_the_cut_is_the_least_of_all_maximum_flows(shape):
    task = Task.of(load_network(shape), "all-reduce", 0)
    graph, flows = task.graph, digraph(task.graph, task.graph.capacity)
    hosts = range(1, graph.host_count)
    least = min(networkx.maximum_flow_value(flows, 0, host, "weight") for host in hosts)
    cut = tightest_cut(graph, task.collective, None)
    assert cut_bound(graph, task.collective, None, cut) == pytest.approx(least)


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [{items[0]}, *rest]
        for index, part in enumerate(rest):
            yield [*rest[:index], part | {items[0]}, *rest[index + 1 :]]


@pytest.mark.parametrize("seed", range(20))
def test_the_partition_is_the_weakest_of_all(seed):
    rng = random.Random(seed)
    pairs = [(a, b) for b in range(7) for a in range(b) if b == a + 1 or rng.random() < 0.4]
    links = [Link(a, b, 1e6 * rng.choice([1, 1, 2, 3, 9])) for a, b in pairs]
    _, _, dual = begin(Network(tuple("abcdefg"), tuple(links)))
    dual.tighten(lambda: False)

    def strength(parts):
        crossing = (x for x in links if not any({x.source, x.target} <= part for part in parts))
        return sum(x.bandwidth for x in crossing) / (len(parts) - 1) if parts[1:] else math.inf

    assert dual.exact
    assert dual.bound * dual.unit == pytest.approx(min(map(strength, partitions(range(7)))))


@pytest.mark.parametrize("collective", ["all-reduce", "broadcast", "reduce"])
def test_least_squares_alone_reach_the_flow_lp(collective):
    for seed in range(15):
        network = random_network(seed)
        task, problem, dual = begin(network, collective)
        nothing = fit(problem, dual.capacity, [], np.zeros(0))
        packing = finish(problem, dual, ProgressMonitor(), nothing)
        expanded = expand(task.empty_plan(packing.rate * dual.unit), problem, packing, dual.unit)
        assert verify(expanded).problems == ()
        assert expanded.rate == pytest.approx(flow_rate(network, collective, 1), rel=1e-5), seed
