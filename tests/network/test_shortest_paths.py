import random

import networkx
import pytest

from allsum.network.shortest_paths import ShortestPaths


@pytest.mark.parametrize("seed", range(20))
def test_costs_and_paths_agree_with_networkx(seed):
    rng, graph = random.Random(seed), networkx.gnp_random_graph(12, 0.2, seed, directed=True)
    weights = {edge: rng.randrange(4) for edge in graph.edges}
    expected = networkx.single_source_dijkstra_path_length(
        graph, 0, weight=lambda a, b, _: weights[a, b]
    )

    def edges(node, costs):
        return ((b, costs[a] + weights[a, b], (a, b)) for a, b in graph.out_edges(node))

    assert ShortestPaths(0, 0, edges).costs == expected
    for target in range(1, 12):
        path = ShortestPaths(0, 0, edges, target).path_to(target)
        assert bool(path) == (target in expected)
        if path:
            assert [0, *(b for _, b in path)] == [*(a for a, _ in path), target]
            assert sum(map(weights.get, path)) == expected[target]
