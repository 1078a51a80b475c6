"""The choice by size, and the plans that add in the order of the ranks."""

import pytest

from allsum.network import load_network
from allsum.planning import ALGORITHMS, ordered
from allsum.planning.selector import Selector
from allsum.plans import COLLECTIVES, verify

SIZES = [64, 1 << 14, 1 << 20, 1 << 26]


@pytest.mark.parametrize("collective", ["all-reduce", "reduce-scatter", "broadcast", "gather"])
@pytest.mark.parametrize("network", ["torus:3x3,latency=50us", "servers:3x2"])
def test_no_algorithm_is_predicted_to_beat_the_choice(network, collective):
    selector, fresh = (Selector(load_network(network), collective, 1) for _ in range(2))
    chosen = [selector.best(size) for size in SIZES]
    for size, (plan, seconds) in reversed(list(zip(SIZES, chosen, strict=True))):
        assert seconds <= 1.01 * min(fresh.forced(name, size).seconds for name in ALGORITHMS)
        assert fresh.best(size).plan.to_dict() == plan.to_dict()


@pytest.mark.parametrize("size", [8 << 20, 64 << 20, 1 << 30])
def test_large_calls_go_round_a_ring_on_a_plain_switch(size):
    plan, _ = Selector(load_network("star:8@100Mbit/s"), "all-reduce").best(size)
    assert plan.algorithm == "ring"


def test_small_calls_get_fewer_trees_and_every_packing_has_its_bound():
    selector = Selector(load_network("torus:4x4"), "all-reduce")
    small, *_, large = plans = [selector.best_packing(size).plan for size in SIZES]
    assert len(small.trees) < len(large.trees)
    for plan in plans:
        verify(plan)
        assert plan.tree_bound == pytest.approx(large.rate, rel=0.01)


def expression(plan, tree, rank):
    """Return the ranks whose inputs a rank adds up, nested as it adds them."""
    children = [
        child for child, up in enumerate(tree.reduce) if up >= 0 and plan.routes[up][-1] == rank
    ]
    terms = [r if r == rank else expression(plan, tree, r) for r in sorted([rank, *children])]
    total = terms[0]
    for term in terms[1:]:
        total = total, term
    return total


@pytest.mark.parametrize("collective", ["all-reduce", "reduce-scatter", "reduce"])
@pytest.mark.parametrize("network", ["cycle:4", "servers:2x2", "rails:4x2"])
def test_ordered_plans_add_from_left_to_right(network, collective):
    task = load_network(network), COLLECTIVES[collective], 2
    for plan in (*ordered.direct_plans(*task), ordered.chain_plan(*task)):
        assert sum(plan.rates) == pytest.approx(plan.rate)
        assert {expression(plan, tree, tree.root) for tree in plan.trees} == {(((0, 1), 2), 3)}
