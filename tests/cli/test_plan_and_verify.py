import json
from pathlib import Path

import pytest

from allsum.cli import main

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/networks").glob("*.json"))


def run_json(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


@pytest.mark.parametrize("network", EXAMPLES, ids=lambda path: path.stem)
def test_plan_then_verify(network, tmp_path, capsys):
    _, planned = run_json(capsys, "plan", network, "-o", tmp_path / "p.json", "--size", "64MiB")
    status, checked = run_json(capsys, "verify", tmp_path / "p.json")
    assert (status, checked["valid"], checked["optimal"]) == (0, True, True)
    assert checked["rate"] == planned["rate"] >= planned["ring_rate"]
    assert 1 < planned["time"] * planned["rate"] / 2**26 < 1.1
    assert planned["bottleneck"]


def test_the_report_shows_names_as_they_are(tmp_path, capsys):
    links = [{"between": ["[red]a", "é"]}, {"between": ["é", "c"], "bandwidth": "1 Gbit/s"}]
    (tmp_path / "n.json").write_text(json.dumps({"ranks": ["[red]a", "é", "c"], "links": links}))
    assert main(["plan", str(tmp_path / "n.json"), "--bandwidth", "10Mbit/s"]) == 0
    report = capsys.readouterr().out
    assert "[red]a <-> é  10 Mbit/s" in report
    assert "optimal among all schemes" in report
    assert "1.33x" in report


def test_an_unbounded_rate_is_null(capsys):
    status, planned = run_json(capsys, "plan", "line:1", "--size", "1MiB")
    assert (status, planned["rate"], planned["cut_bound"], planned["time"]) == (0, None, None, 0)


def test_verify_tells_invalid_from_unreadable(tmp_path, capsys):
    path = tmp_path / "p.json"
    run_json(capsys, "plan", "ring:4", "--collective", "scatter", "--root", "r2", "-o", path)
    text = path.read_text()
    path.write_text(text.replace("1 Gbit/s", "900 Mbit/s"))
    status, checked = run_json(capsys, "verify", path)
    assert (status, checked["valid"], checked["optimal"]) == (1, False, False)
    path.write_text(text[:-20])
    assert main(["verify", str(path)]) == 2


@pytest.mark.parametrize(
    "options",
    [["--size", "big"], ["--bandwidth", "10"], ["--root", "1"], ["-o", "."], ["--html", "-"]],
)
def test_bad_options(options, capsys):
    assert main(["plan", "ring:4", *options]) == 2
    assert options[options[0] == "-o"] in capsys.readouterr().err


def test_the_network_file_is_not_overwritten(tmp_path):
    path = tmp_path / "n.json"
    path.write_text(EXAMPLES[0].read_text())
    assert main(["plan", str(path), "-o", str(path)]) == 2
    assert path.read_text() == EXAMPLES[0].read_text()


def test_the_time_limit_also_ends_the_packing_for_a_page(tmp_path):
    page = tmp_path / "page.html"
    options = ["--algorithm", "ring", "--time-limit", "0", "--html", str(page)]
    assert main(["plan", "ring:4", *options]) == 0
    assert "ended early" in page.read_text()
