"""`benchmarks/run.py`: how it starts ranks, times things, and turns figures into pages."""

import os
import re
import subprocess
import sys
from xml.etree.ElementTree import parse

import pytest

from allsum import Error, InputError
from allsum.lab.bench import BenchRow, Settings
from allsum.lab.bench.timing import interleave
from allsum.lab.job import Cluster
from allsum.report.charts import Axis
from benchmarks.charts import bar_chart
from benchmarks.harness import peers
from benchmarks.harness.pages import PERFORMANCE, RESULTS, Headline, publish
from benchmarks.harness.ranks import ROOT, on_ranks
from benchmarks.harness.tables import heading, line, speed_up

PAGE = "Before\n<!-- bench a -->\nold a\n<!-- end -->\nBetween\n<!-- bench ab -->\nold ab\n"
TABLE = [heading("Net", "Size", "Share"), line("x", 1, 10), line("x", 2, 9.5), line(r"\1", 1, 3)]
HEADLINE = Headline("Net", "Share")


def first(options):
    """First title

    Its method.
    """


def second(options):
    """Second title

    Another method.
    """


SECTIONS = {"a": first, "ab": second}


def performance_page(folder, text):
    (folder / "docs").mkdir()
    (folder / PERFORMANCE).write_text(text)
    return folder / PERFORMANCE


def test_only_the_sections_own_headline_is_rewritten(tmp_path):
    page = performance_page(tmp_path, PAGE)
    chart = bar_chart({"x": [1.0, 0.25]}, ["one", "quarter"], Axis(), "Bars")
    for table in (TABLE[:2], TABLE):
        publish(tmp_path, SECTIONS, "a", [*table, chart], HEADLINE)
    before, region = page.read_text().split("<!-- bench a -->")
    region, after = region.split("<!-- end -->")
    assert (before, after) == ("Before\n", "\nBetween\n<!-- bench ab -->\nold ab\n")
    summary = "| Net | Share |\n|---|---|\n| x | 9.5 to 10 |\n| \\1 | 3 |"
    assert region.split("\n\n")[1:3] == [summary, "![Bars](performance-a.svg)"]
    *_, whole, quarter = parse(tmp_path / "docs/performance-a.svg").findall(".//{*}g/{*}rect")
    assert float(whole.get("height")) == pytest.approx(4 * float(quarter.get("height")))


def test_the_results_keep_the_other_sections_figures(tmp_path):
    for name, figures in [("ab", "| kept |"), ("a", "| replaced |"), ("a", "| new |")]:
        publish(tmp_path, SECTIONS, name, [figures])
    text = (tmp_path / RESULTS).read_text()
    found = re.findall(r"^(?:## .*|.* method\.|\|.*)$", text, re.MULTILINE)
    assert found[:3] == ["## First title", "Its method.", "| new |"]
    assert found[3:] == ["## Second title", "Another method.", "| kept |"]


@pytest.mark.parametrize("text", [PAGE, "<!-- bench ab -->\nprose\n" + PAGE])
def test_a_region_with_no_end_is_refused_and_the_page_kept(tmp_path, text):
    page = performance_page(tmp_path, text)
    with pytest.raises(InputError, match="<!-- end -->"):
        publish(tmp_path, SECTIONS, "ab", TABLE, HEADLINE)
    assert page.read_text() == text


def test_the_committed_results_are_what_the_driver_writes(tmp_path):
    """Fails if a section's docstring or 2D-HRA's formulas changed: run `benchmarks/run.py hra`."""
    command = [sys.executable, ROOT / "benchmarks/run.py", "hra", "--out", tmp_path]
    subprocess.run(command, check=True, timeout=120, capture_output=True)
    written, committed = (
        re.sub(r"(?m)^From `python.*", "", (folder / RESULTS).read_text("utf-8"))
        for folder in (tmp_path, ROOT)
    )
    assert written == committed


def test_each_rank_returns_its_result_and_a_failure_is_raised():
    assert on_ranks(Cluster(2), os.getenv, "RANK") == ["0", "1"]
    with pytest.raises(Error, match="rank 0 exited"):
        on_ranks(Cluster(1), int, "no number")


def test_mpi_counts_at_its_best_and_a_wrong_result_fails(monkeypatch):
    def row(library, size, time, wrong=0):
        return BenchRow(library, "all-reduce", 2, size, time, 0, 0, wrong, None, None, "", 1)

    times = {8: (1.0, 2.0, 3.0), 16: (1.0, 3.0, 1.5)}
    libraries = "allsum", "mpi", "mpi-ring"
    rows = [row(libraries[i], size, times[size][i]) for size in times for i in range(3)]
    monkeypatch.setattr(peers, "bench_launched", lambda *_: rows)
    cases = peers.measure(Cluster(2), Settings())
    assert [speed_up(case.own.time, case.seconds("mpi")) for case in cases] == ["2.00", "1.50"]
    rows.append(row("gloo", 16, 1.0, wrong=1))
    with pytest.raises(Error, match="wrong"):
        list(peers.measure(Cluster(2), Settings()))


def test_samplers_take_turns_and_short_samples_do_not_count():
    turns = []

    def taking(seconds):
        return lambda count: turns.append((seconds, count)) or seconds

    assert interleave([taking(0.25), taking(2.0)], 2, 1.0) == [[0.25, 0.25], [2.0, 2.0]]
    assert turns == [(0.25, 1), (2.0, 1), (0.25, 4), (2.0, 1), (0.25, 4)]
