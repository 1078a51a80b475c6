"""The benchmark's arithmetic: what it expects of a result, and what it makes of the samples."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from allsum.lab.bench import COLLECTIVES, Settings
from allsum.lab.bench.operands import Operands
from allsum.lab.bench.reference import Reference, plan_reference
from allsum.lab.bench.ring_order import best_routed_ring
from allsum.lab.bench.runner import LibrarySetup, run_cases
from allsum.lab.bench.sampler import Sample
from allsum.lab.bench.settings import usable_size
from allsum.lab.emulator.layout import routed_paths
from allsum.network import load_network

RANKS = 3
RESULTS = {
    "all-reduce": lambda inputs, rank: sum(inputs),
    "reduce": lambda inputs, rank: sum(inputs) if rank == 0 else None,
    "broadcast": lambda inputs, rank: inputs[0],
    "all-gather": lambda inputs, rank: np.stack(inputs),
    "gather": lambda inputs, rank: np.stack(inputs) if rank == 0 else None,
    "reduce-scatter": lambda inputs, rank: sum(inputs)[rank],
    "scatter": lambda inputs, rank: inputs[0][rank],
    "all-to-all": lambda inputs, rank: np.stack([x[rank] for x in inputs]),
    "send": lambda inputs, rank: inputs[0] if rank == 2 else None,
}


@pytest.mark.parametrize("collective", sorted(set(COLLECTIVES) - {"barrier"}))
def test_the_right_result_passes_and_a_near_miss_does_not(collective):
    size = usable_size(collective, 1 << 20, RANKS)
    everyone = [Operands(collective, size, rank, RANKS, receiver=2) for rank in range(RANKS)]
    inputs = [operands.source for operands in everyone]
    for rank, operands in enumerate(everyone):
        right = RESULTS[collective](inputs, rank)
        if right is None:
            assert operands.expected is None
            continue
        from_one_rank = RESULTS[collective]([inputs[1]] * RANKS, rank)
        for wrong in (np.roll(right, 1), from_one_rank):
            operands.result[...] = wrong
            assert operands.count_wrong() > right.size // 2
        operands.result[...] = right
        assert operands.count_wrong() == 0


def test_sizes_become_whole_equal_parts():
    settings = Settings(["all-reduce", "all-gather", "barrier"], [1, 2, 1001])
    assert settings.cases(3) == [
        ("all-reduce", 4),
        ("all-reduce", 1000),
        ("all-gather", 12),
        ("all-gather", 996),
        ("barrier", 0),
    ]


def test_a_row_has_the_slowest_rank_of_the_best_variant_and_any_wrong_result():
    turns = []

    def own(request):
        turns.append("allsum")
        return [Sample(0.1, 0), Sample(0.5, 0), Sample(0.2, 0)]

    def peer(request):
        turns.append("gloo")
        return [Sample(1.0, 0) if request.order == (0, 2, 1) else Sample(2.0, 1)] * 3

    reference = Reference(3, (0, 2, 1), has_links=True, bounds={"all-reduce": 2400.0})
    setups = [LibrarySetup("allsum", own), LibrarySetup("gloo", peer)]
    first, second = run_cases(setups, reference, Settings(sizes=[600], rounds=3, seconds=1.5))
    assert (first.time, first.algbw, first.busbw, first.share) == (0.5, 1200, 1600, 0.5)
    assert (first.wrong, first.samples) == (0, 3)
    assert (second.time, second.variant, second.wrong, second.samples) == (1, "ring order", 3, 2)
    assert turns[:6] == ["allsum", "gloo", "gloo"] * 2


@pytest.mark.parametrize(("bound", "peers_first"), [(1e6, 1 << 20), (1e9, 1 << 24)])
def test_a_size_is_warmed_up_in_full_except_by_peers_on_slow_links(bound, peers_first):
    sizes = {"allsum": [], "gloo": []}

    def sample(library, request):
        sizes[library].append(request.size_bytes)
        return [Sample(9.0 if len(sizes[library]) == 1 else 1.0, 0)]

    reference = Reference(2, (0, 1), has_links=True, bounds={"all-reduce": bound})
    setups = [LibrarySetup(library, partial(sample, library)) for library in sizes]
    rows = list(run_cases(setups, reference, Settings(sizes=[1 << 24], rounds=1)))
    assert sizes == {"allsum": [1 << 24] * 2, "gloo": [peers_first, 1 << 24]}
    assert [row.time for row in rows] == [1.0, 1.0]


def test_on_one_way_links_a_peer_may_go_round_backwards():
    def backwards(request):
        return [Sample(1.0 if request.order == (0, 3, 2, 1) else 3.0, 0)]

    reference = plan_reference(load_network("cycle:4"), 4, [])
    (row,) = run_cases([LibrarySetup("gloo", backwards)], reference, Settings(sizes=[4]))
    assert (row.time, row.variant) == (1.0, "reversed ring order")


def test_the_reference_has_a_ring_of_neighbours_and_the_bound():
    reference = plan_reference(load_network("hypercube:3@7MB/s"), 16, ["all-reduce", "barrier"])
    machines = [rank // 2 for rank in reference.ring[::2]]
    assert sorted(reference.ring) == list(range(16))
    assert reference.ring[0] == 0
    assert all((machines[i] ^ machines[i - 1]).bit_count() == 1 for i in range(8))
    assert reference.bounds == {"all-reduce": pytest.approx(12e6)}
    assert plan_reference(load_network("ring:4@1MB/s"), 4, ["send"]).bounds == {"send": 2e6}


def test_the_peers_ring_suits_the_routes_that_they_must_take():
    # The cables form a ring with one slow link. Going out and back along the others avoids it.
    network = load_network(Path(__file__).parents[2] / "benchmarks" / "uneven-cables.json")
    ring, paths = plan_reference(network, 6, []).ring, routed_paths(network)
    loads = Counter(hop for i in range(6) for hop in paths[ring[i - 1], ring[i]])
    assert min(hop.bandwidth / count for hop, count in loads.items()) == 150e6 / 8


def test_a_large_ring_is_untangled_by_search():
    tangled = (0, 1, 6, 5, 4, 3, 2, 7, 8, 9, 10, 11)
    cycle = load_network("cycle:12")
    assert best_routed_ring(cycle, tangled) == tuple(range(12))
