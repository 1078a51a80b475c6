"""Programs, run on symbols in rounds with no runtime, against each collective's definition."""

import threading
from itertools import groupby

import numpy as np
import pytest

import allsum
from allsum.cancellation import cancelled_by
from allsum.planning import ordered
from allsum.planning.selector import Selector
from allsum.plans import COLLECTIVES
from allsum.plans.program import lower
from allsum.plans.simulator import Simulator

NETWORKS = ["ring:5", "servers:3x2", "torus:3x3,uneven=2"]
ROOT = 1


def run_slice(each):
    """Return each rank's result: the (rank, input part) terms of its sum, in the order added."""
    nodes, mail = each.nodes, {}

    def value(rank, final):
        node = nodes[rank]
        if final and node.bcast_parent:
            return mail[node.bcast_parent]
        terms = [mail[edge] for edge in node.reduce_children]
        terms.insert(node.input_position, [(rank, node.input)])
        return [term for operand in terms for term in operand]

    for adds in (True, False):
        for number, together in groupby(sorted(each.rounds(adds=adds)), key=lambda pair: pair[0]):
            edges = [edge for _, edge in together]
            assert all(edge.step <= number for edge in edges)
            mail |= {edge: value(edge.source, not adds) for edge in edges}
    assert set(mail) == set(each.edges)
    return {rank: value(rank, True) for rank, node in nodes.items() if node.output is not None}


def outputs(program):
    """Return the terms that fill each (rank, output part), having checked that they cover it."""
    pieces = {}
    for each in program.slices():
        for rank, terms in run_slice(each).items():
            part = rank, each.nodes[rank].output
            pieces.setdefault(part, []).append((each.start, each.stop, terms))
    for found in pieces.values():
        assert [0.0, *(stop for _, stop, _ in found)] == [*(start for start, _, _ in found), 1.0]
    return {part: [terms for _, _, terms in found] for part, found in pieces.items()}


def definition(collective, count):
    ranks = range(count)
    return {
        "all-reduce": {(r, 0): [(s, 0) for s in ranks] for r in ranks},
        "all-gather": {(r, s): [(s, 0)] for r in ranks for s in ranks},
        "reduce-scatter": {(r, 0): [(s, r) for s in ranks] for r in ranks},
        "broadcast": {(r, 0): [(ROOT, 0)] for r in ranks if r != ROOT},
        "reduce": {(ROOT, 0): [(s, 0) for s in ranks]},
        "gather": {(ROOT, s): [(s, 0)] for s in ranks},
        "scatter": {(r, 0): [(ROOT, r)] for r in ranks},
        "all-to-all": {(r, s): [(s, r)] for r in ranks for s in ranks},
    }[collective]


def assert_computes(program, arrange=sorted):
    expected = definition(program.collective.name, program.rank_count)
    found = outputs(program)
    assert found.keys() == expected.keys()
    for part, sums in found.items():
        assert all(arrange(terms) == expected[part] for terms in sums)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_program_computes_its_collective(network, collective):
    selector = Selector(allsum.load_network(network), collective, ROOT)
    for algorithm in ("trees", "ring", "halving-doubling"):
        assert_computes(lower(selector.forced(algorithm, 1 << 20).plan))


@pytest.mark.parametrize("collective", ["all-reduce", "reduce-scatter", "reduce"])
@pytest.mark.parametrize("network", NETWORKS)
def test_an_ordered_program_adds_from_the_first_rank_to_the_last(network, collective):
    arguments = allsum.load_network(network), COLLECTIVES[collective], ROOT
    for plan in (*ordered.direct_plans(*arguments), ordered.chain_plan(*arguments)):
        assert_computes(lower(plan, in_order=True), arrange=list)


def test_the_slices_load_each_route_as_the_plans_trees_do():
    plan = allsum.plan("torus:3x3,uneven=2")
    planned, lowered = np.zeros((2, len(plan.routes)))
    for tree in plan.trees:
        for routes in (tree.reduce, tree.broadcast):
            np.add.at(planned, routes[routes >= 0], tree.rate / plan.rate)
    for each in lower(plan).slices():
        np.add.at(lowered, [edge.route for edge in each.edges], each.stop - each.start)
    assert lowered == pytest.approx(planned)


def test_a_large_ring_stays_small():
    plan = Selector(allsum.load_network("cycle:4096"), "all-reduce").forced("ring", 0).plan
    program = lower(plan)
    assert len(program.runs) <= 4 * 4096
    assert len(next(program.slices()).edges) == 2 * 4095


def test_lowering_and_simulating_can_be_cancelled():
    plan, cancelled, done = allsum.plan("ring:4"), threading.Event(), []
    program, simulator = lower(plan), Simulator(plan)
    cancelled.set()
    with cancelled_by(cancelled):
        done.append(list(program.slices()))
    with cancelled_by(cancelled):
        done.append(simulator.seconds(1 << 20))
    assert not done
