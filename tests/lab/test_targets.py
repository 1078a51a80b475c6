"""The parts of `benchmarks/run.py` that turn measurements into pages."""

from xml.etree.ElementTree import parse

import pytest

from allsum import Error, InputError
from allsum.lab.bench import BenchRow, Settings
from allsum.lab.job import Cluster
from allsum.report.charts import Axis, bar_chart
from benchmarks.targets import races, timing
from benchmarks.targets.pages import publish
from benchmarks.targets.tables import speed_up

PAGE = "Before\n<!-- bench a -->\nold a\n<!-- end -->\nBetween\n<!-- bench ab -->\nold ab\n"


def test_only_the_sections_own_region_is_rewritten(tmp_path):
    page = tmp_path / "other.md"
    page.write_text(PAGE)
    chart = bar_chart({"x": [1.0, 0.25]}, ["one", "quarter"], Axis(), "Bars")
    for table in ("| first |", r"| second \1 |"):
        assert publish(tmp_path, "a", [table, chart]) == page
    before, region = page.read_text().split("<!-- bench a -->")
    region, after = region.split("<!-- end -->")
    assert (before, after) == ("Before\n", "\nBetween\n<!-- bench ab -->\nold ab\n")
    assert region.split("\n\n")[1:3] == [r"| second \1 |", "![Bars](performance-a.svg)"]
    *_, whole, quarter = parse(tmp_path / "performance-a.svg").findall(".//{*}g/{*}rect")
    assert float(whole.get("height")) == pytest.approx(4 * float(quarter.get("height")))


def test_a_section_with_no_region_is_added_once(tmp_path):
    for _ in range(2):
        publish(tmp_path, "new", ["| table |"])
    assert (tmp_path / "performance.md").read_text().count("| table |") == 1


@pytest.mark.parametrize("text", [PAGE, "<!-- bench ab -->\nprose\n" + PAGE])
def test_a_region_with_no_end_is_refused_and_the_page_kept(tmp_path, text):
    (tmp_path / "performance.md").write_text(text)
    with pytest.raises(InputError, match="no <!-- end -->"):
        publish(tmp_path, "ab", ["| table |"])
    assert (tmp_path / "performance.md").read_text() == text


def test_mpi_counts_at_its_best_and_a_wrong_result_fails(monkeypatch):
    def row(library, size, time, wrong=0):
        return BenchRow(library, "all-reduce", 2, size, time, 0, 0, wrong, None, None, "", 1)

    times = {8: (1.0, 2.0, 3.0), 16: (1.0, 3.0, 1.5)}
    libraries = "allsum", "mpi", "mpi-ring"
    rows = [row(libraries[i], size, times[size][i]) for size in times for i in range(3)]
    monkeypatch.setattr(races, "bench_launched", lambda *_: rows)
    cases = races.measure(Cluster(2), Settings())
    cells = [speed_up(case.own.time, case.seconds("mpi"), 2) for case in cases]
    assert cells == [("2.00", "2, met"), ("1.50", "2, **missed**")]
    rows.append(row("gloo", 16, 1.0, wrong=1))
    with pytest.raises(Error, match="wrong"):
        list(races.measure(Cluster(2), Settings()))


def test_actions_take_turns_and_short_samples_do_not_count(monkeypatch):
    turns = []

    def sample(action, repeats, slowest):
        turns.append((action, repeats))
        return action

    monkeypatch.setattr(timing, "sample", sample)
    assert timing.take_turns({"a": 0.25, "b": 2.0}, 2, 1.0, max) == {"a": 0.25, "b": 2.0}
    assert turns == [(0.25, 1), (2.0, 1), (0.25, 4), (2.0, 1), (0.25, 4)]
