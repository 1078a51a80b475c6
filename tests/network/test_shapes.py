import tracemalloc

import networkx
import pytest

from allsum.errors import InputError
from allsum.network import load_network


@pytest.mark.parametrize(
    ("shape", "graph"),
    [
        ("complete:5", networkx.complete_graph(5)),
        ("Ring:6", networkx.cycle_graph(6)),
        ("cycle:4", networkx.cycle_graph(4, networkx.DiGraph)),
        ("line:4", networkx.path_graph(4)),
        ("star:4", networkx.star_graph(4)),
        ("hypercube:3", networkx.hypercube_graph(3)),
        ("torus:2x3x4", networkx.grid_graph((2, 3, 4), periodic=True)),
        ("rails:4x2", networkx.complete_bipartite_graph(4, 2)),
        ("fat_tree:3x3,uplink=8Mbit/s", networkx.balanced_tree(3, 2)),
        ("sites:2x1,uplink=8Mbit/s", networkx.path_graph(4)),
        (
            "dragonfly:3x2x1",
            networkx.corona_product(networkx.cycle_graph(6), networkx.path_graph(1)),
        ),
    ],
)
def test_shapes(shape, graph):
    network = load_network(f"{shape}@8Mbit/s")
    assert networkx.is_isomorphic(networkx.DiGraph(list(network.arcs)), graph.to_directed())
    assert {sum(link.bandwidth for link in arc) for arc in network.arcs.values()} == {1e6}


def flow(network, sources, targets):
    """The most bytes per second that some ranks can send to others."""
    graph = networkx.DiGraph()
    for arc, links in network.arcs.items():
        graph.add_edge(*arc, capacity=sum(link.bandwidth for link in links))
    graph.add_edges_from(("from", network.hosts[rank]) for rank in sources)
    graph.add_edges_from((network.hosts[rank], "to") for rank in targets)
    return networkx.maximum_flow_value(graph, "from", "to")


@pytest.mark.parametrize(
    ("shape", "ranks", "side", "expected"),
    [
        ("rails:4x2", 4, 1, 120),
        ("sites:2x3", 6, 3, 6),
        ("sites:3x4,oversubscription=3:2", 12, 4, 160),
        ("servers:3x4,ports=2", 12, 4, 120),
        ("servers:3x4,ports=2,inner=500B/s", 12, 4, 120),
        ("servers:3x4,inner=500B/s", 12, 1, 500),
        ("fat-tree:4x8", 32, 16, 960),
        ("fat-tree:4x8,oversubscription=4,spines=3,ports=2", 32, 8, 240),
        ("fat-tree:2x3x4,oversubscription=2,spines=2,gpus=2", 48, 24, 360),
        ("rail-optimized:4x8", 32, 8, 480),
        ("rail-optimised:4x8,inner=500B/s", 32, 1, 560),
        ("dragonfly:5x4x2", 40, 8, 240),
        ("dragonfly:5x4x2,oversubscription=4", 40, 8, 120),
        ("torus:3x3,gpus=2", 18, 2, 240),
    ],
)
def test_what_leaves_the_first_ranks(shape, ranks, side, expected):
    network = load_network(shape, "60 B/s")
    assert len(network.ranks) == ranks
    assert flow(network, range(side), range(side, ranks)) == pytest.approx(expected)
    assert load_network(network.to_dict()) == network


def test_each_kind_of_link_has_its_speed_and_latency():
    options = "latency=5us, Uplink=0,5MB/s,uplink_latency=25ms,inner=9MB/s,inner-latency=1us"
    network = load_network(f"sites:2x1@2,5MB/s,{options}")
    assert [(link.bandwidth, link.latency) for link in network.links] == [
        *[(2.5e6, 5e-6)] * 2,
        (5e5, 0.025),
        *[(9e6, 1e-6)] * 2,
    ]


def test_uneven_speeds_fill_their_range_and_follow_the_seed():
    def speeds(seed):
        network = load_network(f"torus:16x16@100B/s,uneven=4,seed={seed}")
        return [link.bandwidth for link in network.links]

    assert speeds(1) == speeds(1) != speeds(2)
    assert 25 <= min(speeds(1)) < 27
    assert 98 < max(speeds(1)) <= 100


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("ring", "like ring:8"),
        ("ring:0", "at least 1"),
        ("ring:2x2", "like ring:8"),
        ("sites:6", "like sites:2x3"),
        ("ring:4@5", "no unit"),
        ("blob:3", "not a shape"),
        ("ring:4,uplink=1Gbps", "no option 'uplink'; it takes latency"),
        ("ring:4,latency", "latency=20us"),
        ("ring:4,latency=5", "latency: .*units"),
        ("ring:4,seed=1,seed=2", "twice"),
        ("ring:4,uneven=0.5", "uneven: .*ratio"),
        ("star:4,ports=-1", "ports: .*whole number"),
        ("sites:2x2,oversubscription=1:0", "ratio"),
        ("sites:2x2,oversubscription=2,uplink=1Gbps", "not both"),
        ("servers:2x2,inner-latency=1us", "inner="),
    ],
)
def test_a_bad_shape_is_named_with_its_cause(shape, cause):
    with pytest.raises(InputError, match=f"{shape}: .*{cause}"):
        load_network(shape)


@pytest.mark.parametrize(
    "shape",
    [
        "complete:1000000",
        "complete:10000",
        "hypercube:99",
        f"line:{'9' * 5000}",
        "servers:99999x99999",
        "ring:4,gpus=1000000000",
        "star:4,ports=1000000000000",
        "rails:8000x8000",
        "fat-tree:2x2,spines=1000000000",
        "dragonfly:5000x1x1",
    ],
    ids=lambda shape: shape[:32],
)
def test_a_huge_shape_is_refused_in_little_memory(shape):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="too large"):
            load_network(shape)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
