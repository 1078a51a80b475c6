"""Steps, runs, and the compact file."""

import base64
import json
import zlib
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from planning.classical.support import build

from allsum.errors import InputError
from allsum.planning import plan as best_plan
from allsum.plans import InvalidPlanError, Tree, compact, depth, load_plan, model, verify
from allsum.plans.forest import Forest
from allsum.plans.traffic import arc_loads

FIELDS = ("rate", "root", "reduce", "broadcast", "reduce_steps", "broadcast_steps")


def listed(trees):
    return [[np.array(getattr(tree, field)).tolist() for field in FIELDS] for tree in trees]


def edges_and_steps(plan):
    return [
        [
            (tree.rate, tree.root, phase, plan.routes[edges[rank]], step[rank])
            for phase in plan.forest.phases
            for edges, step in [(getattr(tree, phase), getattr(tree, f"{phase}_steps"))]
            for rank in np.flatnonzero(edges >= 0)
        ]
        for tree in plan.trees
    ]


@pytest.fixture
def always_compact(monkeypatch):
    monkeypatch.setattr(model, "MAX_PLAIN_RANKS", 0)


@pytest.mark.parametrize("seed", range(5))
def test_a_forest_gives_its_trees_back(seed):
    rng = np.random.default_rng(seed)
    edges, steps = rng.integers(-1, 2, (2, 9, 2, 6), dtype=np.int32)
    steps[edges < 0] = -1
    trees = [Tree(rng.random(), i % 6, *edges[i], *steps[i]) for i in range(9)]
    forest = Forest.of(trees, 6)
    assert listed(forest) == listed(forest[:]) == listed(trees)
    assert listed([forest[-1]]) == listed(trees[-1:])


def test_loads_match_a_count_edge_by_edge():
    plan = build("2d-hra", "torus:3x4,gpus=2,uneven=3")
    loads, graph = np.zeros(len(plan.graph.capacity)), plan.graph
    for tree in edges_and_steps(plan):
        for rate, _, _, route, _ in tree:
            for step in pairwise(route):
                if (arc := tuple(graph.vertices[node] for node in step)) in graph.arc_between:
                    loads[graph.arc_between[arc]] += rate
    assert arc_loads(plan) == pytest.approx(loads)


@pytest.mark.parametrize("collective", ["all-reduce", "all-gather", "reduce-scatter"])
@pytest.mark.parametrize("plain_ranks", [0, 256])
def test_steps_survive_the_file(collective, plain_ranks, monkeypatch, tmp_path):
    monkeypatch.setattr(model, "MAX_PLAIN_RANKS", plain_ranks)
    plan = build("halving-doubling", "servers:5x2", collective)
    plan.save(tmp_path / "plan.json")
    assert edges_and_steps(load_plan(tmp_path / "plan.json")) == edges_and_steps(plan)


def test_paths_survive_the_compact_file(always_compact):
    plan = best_plan("ring:5", "all-to-all")
    found = load_plan(plan.to_dict())
    assert (found.paths, found.routes) == (tuple(plan.paths), tuple(plan.routes))
    assert verify(found).optimal


def test_a_large_plan_has_a_small_file(tmp_path):
    plan = build("ring", "star:1021")
    plan.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").stat().st_size < 100_000
    assert verify(tmp_path / "plan.json").rate == plan.rate
    assert depth(load_plan(tmp_path / "plan.json")) == 2 * 1020


@pytest.mark.parametrize(
    ("phase", "steps", "valid"),
    [
        ("reduce", [2, 1, 0], True),
        ("reduce", [1, -1, 0], True),
        ("reduce", [1, 1, 0], False),
        ("reduce", [0, -1, 0], False),
        ("broadcast", [0, -1, 7], True),
        ("broadcast", [1, -1, 0], False),
    ],
)
def test_steps_must_rise(phase, steps, valid):
    document = build("ring", "line:4", "reduce").to_dict()
    inward = [["r1", "r0"], ["r2", "r1"], ["r3", "r2"]]
    tree = {"rate": 1, "root": "r0", "reduce": inward, "broadcast": [e[::-1] for e in inward]}
    del document["root"]
    document |= {"collective": "all-reduce", "rate": 1, "trees": [tree | {f"{phase}_steps": steps}]}
    verdict = verify(load_plan(document))
    assert verdict.valid == valid
    assert valid or "steps must rise" in verdict.problems[0]


@pytest.mark.parametrize("steps", [[0], [0, 1, -2], [0, 1, 2.5], [0, 1, 2**31], [0, 1, True], "0"])
def test_unreadable_steps_are_refused(steps):
    document = build("ring", "ring:4").to_dict()
    document["trees"][1]["reduce_steps"] = steps
    with pytest.raises(InputError, match=r"trees\[1\]: 'reduce_steps'"):
        load_plan(document)


@pytest.mark.parametrize("column", ["rank", "route", "first", "stop"])
def test_any_change_to_a_run_is_found(column):
    plan = build("halving-doubling", "star:6")
    runs = plan.forest.reduce
    for run in range(len(runs.rank)):
        for change in (-100, -1, 1, 100):
            values = getattr(runs, column).copy()
            values[run] += change
            forest = replace(plan.forest, reduce=runs._replace(**{column: values}))
            verdict = verify(replace(plan, trees=forest))
            # The next route may be another good parent for the same rank.
            if verdict.valid:
                assert column == "route"
                assert plan.routes[values[run]][0] == runs.rank[run]


def deflated(data):
    return base64.b64encode(zlib.compress(data)).decode()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("not base64!", "damaged"),
        (7, "damaged"),
        (deflated(bytes(16))[:-8], "damaged"),
        (deflated(b"odd"), "damaged"),
        (deflated(bytes(4)), "equally long"),
        (deflated(bytes(5000)), "over the limit"),
    ],
    ids=range(6),
)
def test_a_damaged_compact_file_is_refused(always_compact, monkeypatch, value, cause):
    monkeypatch.setattr(compact, "MAX_ARRAY_BYTES", 4096)
    document = json.loads(json.dumps(build("ring", "ring:4").to_dict()))
    document["trees"]["reduce"]["stop"] = value
    with pytest.raises(InputError, match=f"trees: reduce: .*{cause}") as caught:
        load_plan(document)
    assert not isinstance(caught.value, InvalidPlanError)
