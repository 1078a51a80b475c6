import json
from xml.etree import ElementTree

import pytest

from allsum.cli import main


@pytest.fixture
def coded(capsys):
    def run(line, status=0):
        assert main(["coded", *line.split()]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "loads"),
    [
        ("all-gather --nodes 12 --load 2 --distance 1", (5, 5, 10)),
        ("all_to_all --nodes 12 --load 3 --distance 2", (7.5, 6.25, 15)),
        ("all-to-all --nodes 24 --load 4 --placement spread", (28, 18, 36)),
        ("all-gather --nodes 9x9", (22, 20, 70)),
        ("all-to-all --nodes 6 --load 6", (0, 0, 0)),
        ("all-to-all --nodes 1000 --load 2", (124_750, 124_750, 249_500)),
    ],
)
def test_one_case(coded, line, loads):
    found = json.loads(coded(f"{line} --json").out)
    assert (found["communication_load"], found["lower_bound"], found["uncoded"]) == loads


def test_the_report_and_the_table(coded):
    assert "10  (2.00x)" in coded("all-gather --nodes 12 --load 2").out
    rows = coded("all-gather --nodes 12 --load 1-2,12 --distance 1,3").out.splitlines()[2:]
    assert [row.split()[:3] for row in rows[1:4]] == [list("132"), list("215"), list("232")]
    assert len(rows) == 6


def test_a_sweep_is_plotted(coded, tmp_path):
    rows = json.loads(coded(f"all-to-all --nodes 16 --plot {tmp_path}/a.svg --json").out)
    cases = [(r, d) for r in (1, 2, 4, 8, 16) for d in (1, 2, 4, 8)]
    assert [(row["load"], row["distance"]) for row in rows] == cases
    drawing = ElementTree.parse(tmp_path / "a.svg")
    assert len(drawing.findall(".//{*}polyline")) == 4 * 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("all-reduce --nodes 8", "all-reduce"),
        ("all-gather --nodes eight", "--nodes"),
        ("all-gather --nodes 8 --load 9", "from 1 to 8"),
        ("all-gather --nodes 8 --load 1.5", "--load"),
        ("all-gather --nodes 8 --distance 3-2", "--distance"),
        ("all-gather --nodes 8 --distance 1-5", "from 1 to 4"),
        ("all-gather --nodes 8 --load 1-999999999", "2,500"),
        ("all-gather --nodes 800 --load 1-99 --distance 1-99", "2,500"),
        ("all-to-all --nodes 99999", "4,096"),
        ("all-gather --nodes 8 --placement random", "random"),
        ("all-gather --nodes 8 --plot a.png", "SVG"),
        ("all-gather --nodes 8 --plot /no/such/folder/a.svg", "cannot write"),
    ],
)
def test_bad_input(coded, line, cause):
    result = coded(line, status=2)
    assert cause in result.err
    assert not result.out
