"""Every search that a running job starts can be cancelled from another thread."""

import threading

import pytest

from allsum.cancellation import cancelled_by, check_cancelled
from allsum.network import load_network
from allsum.network.graph import Graph
from allsum.planning import best_ring, plan, plan_send
from allsum.planning.packing.group_trees import pack_group_trees
from allsum.planning.selector import Selector

SEARCHES = {
    "trees": lambda network: plan(network),
    "paths": lambda network: plan(network, "all-to-all"),
    "gather": lambda network: plan(network, "gather"),
    "ring": best_ring,
    "send": lambda network: plan_send(network, 0, 5),
    "classical": lambda network: Selector(network, "all-reduce").forced("2d-hra", 1 << 20),
    "ordered": lambda network: Selector(network, "reduce").best_in_order(1 << 20, chain=True),
    "groups": lambda network: pack_group_trees(Graph.of(network), [[0, 5, 9], [1, 7, 11]]),
}


class SetAtThirdCheck(threading.Event):
    checks = 0

    def is_set(self):
        self.checks += 1
        return self.checks >= 3


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_is_left_in_the_middle(name):
    # A network of its own, since the last one's ring is cached.
    network = load_network(f"torus:4x4,uneven={2 + list(SEARCHES).index(name)}")
    with cancelled_by(SetAtThirdCheck()):
        SEARCHES[name](network)
        pytest.fail("the search ran to its end")
    check_cancelled()


def test_only_the_thread_that_asked_is_cancelled():
    event, entered, rates = threading.Event(), threading.Event(), []

    def search():
        with cancelled_by(event):
            rates.append(plan("torus:5x5,uneven=4", progress=hold).rate)

    def hold(_):
        entered.set()
        event.wait(60)

    thread = threading.Thread(target=search)
    thread.start()
    assert entered.wait(60)
    event.set()
    assert plan("ring:4").optimal
    thread.join(60)
    assert (thread.is_alive(), rates) == (False, [])
