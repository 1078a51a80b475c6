"""Schedules against the published loads, closed formulas, and every node's own linear algebra."""

import csv
import dataclasses
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from allsum import InputError
from allsum.coded import Piece, ScheduleError, check, lower_bound, schedule

TABLE = Path(__file__).parents[3] / "shared/specs/coded-ring-loads.tsv"
KINDS = [("all-gather", "cyclic"), ("all-to-all", "cyclic"), ("all-to-all", "spread")]


def rings(most):
    sizes = range(2, most + 1)
    return [(n, r, d) for n in sizes for r in range(1, n + 1) for d in range(1, n // 2 + 1)]


def toruses(most):
    sides = range(2, most + 1)
    return [((n, m), d) for n in sides for m in sides for d in range(1, min(n, m) // 2 + 1)]


def load_of(*arguments, **options):
    return schedule(*arguments, **options).communication_load


def reduced(basis, vector):
    while vector and (pivot := basis.get(vector.bit_length())):
        vector ^= pivot
    return vector


def works(plan, rows, columns, distance):
    """Gaussian elimination on every node, with no use of symmetry or of the medium's own code."""
    nodes, bits = range(rows * columns), {}

    def vector(pieces):
        total = 0
        for piece in pieces:
            total ^= 1 << bits.setdefault(piece, len(bits))
        return total

    def learn(node, equation):
        if rest := reduced(bases[node], equation):
            bases[node][rest.bit_length()] = rest

    def hears(a, b):
        down, across = (a // columns - b // columns) % rows, (a - b) % columns
        steps = sorted([min(down, rows - down), min(across, columns - across)])
        return steps[0] == 0 < steps[1] <= distance

    personal = plan.collective == "all-to-all"
    bases = [{} for _ in nodes]
    for node in nodes:
        for file in plan.files(node):
            for target in nodes if personal else [None]:
                learn(node, vector([Piece(file, target, 0)]))
                learn(node, vector([Piece(file, target, 1)]))
    listeners = [[b for b in nodes if hears(a, b)] for a in nodes]
    for packets in zip(*(map(vector, plan.packets(node)) for node in nodes), strict=True):
        if any(reduced(bases[node], packets[node]) for node in nodes):
            return False
        for node in nodes:
            for listener in listeners[node]:
                learn(listener, packets[node])
    return not any(
        reduced(bases[node], vector([Piece(file, node if personal else None, half)]))
        for node in nodes
        for file in nodes
        for half in (0, 1)
    )


@pytest.mark.skipif(not TABLE.exists(), reason="the table of loads is absent")
def test_every_row_of_the_table():
    rows = list(csv.DictReader(TABLE.read_text().splitlines(), delimiter="\t"))
    assert len(rows) > 40
    for row in rows:
        name = row["collective"].removesuffix("_spread")
        case = name, int(row["N"]), int(row["r"]), int(row["d"])
        placement = "cyclic" if name == row["collective"] else "spread"
        assert load_of(*case, placement=placement) == Fraction(row["achieved_load"]), row
        assert load_of(*case, placement=placement, coded=False) == int(row["uncoded_baseline"]), row
        bound = lower_bound(*case, placement=placement)
        assert bound == pytest.approx(float(row["lower_bound"]), rel=1e-5), row


@pytest.mark.parametrize(("collective", "placement"), KINDS)
def test_small_rings_are_proved_and_lie_between_the_bound_and_the_baseline(collective, placement):
    for n, r, d in rings(15):
        both = [schedule(collective, n, r, d, placement=placement, coded=c) for c in (True, False)]
        for plan in both:
            check(plan)
            assert len(set(plan.files(1))) == r
            assert n > 7 or works(plan, 1, n, d), (n, r, d)
        bound = lower_bound(collective, n, r, d, placement=placement)
        assert bound <= both[0].communication_load <= both[1].communication_load, (n, r, d)
        assert all(len(packet) == 1 for packet in both[1].packets(0))


def test_all_gather_has_the_papers_load():
    for n, r, d in rings(18):
        assert load_of("all-gather", n, r, d) == math.ceil((n - r) / (2 * d))


def test_all_gather_works_on_a_spread_placement():
    for n, r, d in rings(7):
        assert works(schedule("all-gather", n, r, d, placement="spread"), 1, n, d)


def test_cyclic_all_to_all_meets_its_bound_at_distance_one():
    for n, r in [(5, 2), (24, 7), (101, 2), (300, 40)]:
        assert load_of("all-to-all", n, r) == lower_bound("all-to-all", n, r)


def test_spread_placement_takes_the_cheapest_number_of_runs():
    from allsum.coded import rules

    for n, r, d in [*rings(11), (40, 9, 2), (41, 7, 5), (60, 13, 11), (64, 20, 7)]:
        choices = range(1, max(min(r, n - r), 1) + 1)
        counts = [len(rules.all_to_all(n, rules.place(n, r, q)[1], d, True)) for q in choices]
        assert rules.best_runs(n, r, d) == 1 + counts.index(min(counts)), (n, r, d)


def test_toruses():
    for (n, m), d in toruses(9):
        plan, baseline = (schedule("all-gather", (n, m), 1, d, coded=c) for c in (True, False))
        check(plan)
        check(baseline)
        a, b = math.ceil((n - 1) / (2 * d)), math.ceil((m - 1) / (2 * d))
        second = sum(max(m * (k < a), n * (k < b)) for k in range(max(a, b)))
        assert plan.communication_load == Fraction(a + b + second, 2)
        assert n * m > 30 or (works(plan, n, m, d) and works(baseline, n, m, d))
    assert (load_of("all-gather", (9, 9)), lower_bound("all-gather", (9, 9))) == (22, 20)


def test_the_checker_passes_no_damaged_schedule_that_fails():
    random, refused = np.random.default_rng(1), 0
    for trial in range(150):
        collective, placement = KINDS[trial % 3]
        plan = schedule(collective, 7, 1 + trial % 4, 1 + trial % 2, placement=placement)
        terms, row = plan.terms.copy(), random.integers(len(plan.terms))
        if trial % 5:
            terms[row, random.integers(2)] = random.integers(-1, 14 * plan.targets)
        else:
            terms = np.delete(terms, row, axis=0)
        damaged = dataclasses.replace(plan, terms=terms)
        try:
            check(damaged)
        except ScheduleError:
            refused += 1
        else:
            assert works(damaged, 1, 7, 1 + trial % 2)
    assert refused > 120


def test_a_schedule_is_a_value():
    plan = schedule("all-gather", 8, 2, 3)
    assert {plan: 1}[schedule("all_gather", 8, 2, 3)] == 1
    assert plan != schedule("all-gather", 8, 2, 3, coded=False)
    assert plan.packets(7)[0] == (Piece(7, None, 0), Piece(0, None, 0))
    with pytest.raises(ValueError, match="read-only"):
        plan.terms[0, 0] = 5


@pytest.mark.parametrize(
    "arguments",
    [
        ("all-reduce", 8),
        ("all-gather", 0),
        ("all-gather", 10**12),
        ("all-to-all", 5000),
        ("all-gather", "88"),
        ("all-gather", 8, 0),
        ("all-gather", 8, 9),
        ("all-gather", 8, 2.0),
        ("all-gather", 8, True),
        ("all-gather", 8, 1, 0),
        ("all-gather", 9, 1, 5),
        ("all-gather", (4, 4), 2),
        ("all-gather", (3, 8), 1, 2),
        ("all-gather", (1, 8)),
        ("all-to-all", (4, 4)),
    ],
)
def test_parameters_out_of_range(arguments):
    for function in (schedule, lower_bound):
        with pytest.raises(InputError):
            function(*arguments)
