import json
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest

from allsum.errors import InputError
from allsum.planning import plan
from allsum.plans import InvalidPlanError, load_plan, load_verified_plan, verify

DATA = Path(__file__).parent / "data"


@pytest.fixture
def document():
    """One chain on line:3, written by hand."""
    return {
        "format": 1,
        "collective": "all-reduce",
        "rate": 100,
        "network": {
            "ranks": ["a", "b", "c"],
            "links": [
                {"between": ["a", "b"], "bandwidth": "100 B/s", "latency": "1 s"},
                {"between": ["b", "c"], "bandwidth": "400 B/s"},
            ],
        },
        "certificate": {"prices": [{"from": "a", "to": "b", "price": 1}]},
        "trees": [
            {
                "rate": 100,
                "root": "a",
                "reduce": [["b", "a"], ["c", "b"]],
                "broadcast": [["a", "b"], ["b", "c"]],
            }
        ],
    }


def check(document, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(document))
    return load_verified_plan(tmp_path / "plan.json")


def test_a_plan_by_hand(document, tmp_path):
    found = check(document, tmp_path)
    assert (found.rate, found.tree_bound, found.optimal) == (100, 100, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reduce": [["b", "a"]]}, "leaves out 'c'"),
        ({"reduce": [["b", "a"], ["c", "b"], ["c", "b", "a"]]}, "counted twice"),
        ({"reduce": [["b", "c"], ["c", "b"]]}, "leaves out 'b', 'c'"),
        ({"reduce": [["b", "a"], ["c", "b"], ["a", "b"]]}, "has a parent"),
        ({"reduce": [["b", "a"], ["c", "a"]]}, "from 'c' to 'a'"),
        ({"reduce": [["b", "a"], ["c", "b", "a"]]}, "over its bandwidth"),
        ({"broadcast": []}, "leaves out"),
        ({"rate": 99}, "add up to 99"),
        ({"rate": -100}, "-100"),
        ({"rate": float("nan")}, "nan"),
    ],
)
def test_a_tampered_tree_fails(document, tmp_path, change, cause):
    document["trees"][0] |= change
    with pytest.raises(InvalidPlanError, match=cause):
        check(document, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"rate": 101},
        {"trees": []},
        {"collective": "all-gather"},
        {"collective": "all-to-all"},
        {"root": "a"},
        {"certificate": {"prices": [{"from": "a", "to": "b", "price": -1}]}},
        {"certificate": {"prices": [{"from": "a", "to": "c", "price": 1}]}},
    ],
)
def test_a_tampered_plan_fails(document, tmp_path, change):
    with pytest.raises(InvalidPlanError):
        check(document | change, tmp_path)


@pytest.mark.parametrize("change", [{"format": 3}, {"rate": "fast"}, {"trees": [3]}, {"root": "z"}])
def test_an_unreadable_plan_is_not_merely_invalid(document, change):
    with pytest.raises(InputError) as caught:
        load_plan(document | change)
    assert not isinstance(caught.value, InvalidPlanError)


def test_shares_are_checked():
    gathered = plan("complete:3", "all-gather")
    assert not verify(replace(gathered, trees=gathered.trees[:1] * 3))
    exchanged = plan("complete:3", "all-to-all")
    assert not verify(replace(exchanged, paths=exchanged.paths[1:]))
    assert not verify(replace(plan("ring:4", "gather"), root=1))


@pytest.mark.parametrize("collective", ["all-reduce", "all-gather", "reduce", "all-to-all"])
def test_no_certificate_proves_a_bound_below_the_best_rate(collective):
    best, rng = plan("torus:2x3", collective), random.Random(0)
    for _ in range(30):
        prices = {
            arc: rng.choice([0, 1, 10 ** rng.uniform(-300, 300)]) for arc in best.network.arcs
        }
        forged = replace(best.certificate, prices=prices, cut=tuple(rng.sample(range(6), 3)))
        assert verify(replace(best, certificate=forged)).tree_bound >= best.rate * (1 - 1e-12)


@pytest.mark.parametrize("path", sorted(DATA.glob("format-*.json")), ids=lambda path: path.stem)
def test_stored_plans_still_open(path):
    stored = load_verified_plan(path)
    assert stored.optimal
    assert stored.rate == json.loads(path.read_text())["rate"]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space"):
        plan("ring:3").save(tmp_path / "plan.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
