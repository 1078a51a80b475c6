import itertools
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import fromstring

import numpy as np
import pytest
from plans.msccl.gpus import NVLINK, computes_its_collective, dgx1, rate_of

import allsum
from allsum.cli import main
from allsum.network import Link, Network
from allsum.planning import ALGORITHMS
from allsum.plans.msccl import export
from allsum.plans.msccl.messages import list_messages
from allsum.plans.program import lower

COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter"]
EXAMPLES = Path(__file__).parents[3] / "examples/networks"


def uneven_mesh(ranks, seed):
    random = np.random.default_rng(seed)
    pairs = itertools.permutations(range(ranks), 2)
    links = [Link(a, b, random.uniform(1e8, 1e9), duplex=False) for a, b in pairs]
    return Network(tuple(f"r{rank}" for rank in range(ranks)), tuple(links))


def assert_runs(xml):
    algo = fromstring(xml)
    assert max(len(gpu) for gpu in algo) <= 64
    assert max(len(block) for gpu in algo for block in gpu) <= 64
    assert max(int(step.get("cnt")) for step in algo.iter("step")) <= 71
    assert int(algo.get("nchannels")) <= 32
    assert computes_its_collective(xml, in_place=True, seed=1)
    assert computes_its_collective(xml, in_place=False, seed=2)


@pytest.mark.parametrize("seed", range(5))
def test_the_dgx1_all_reduce_keeps_its_full_rate(seed):
    network = dgx1(np.random.default_rng(seed).permutation(8).tolist())
    exported = export(allsum.plan(network))
    assert rate_of(exported.xml, network) == pytest.approx(24 / 7 * NVLINK, rel=1e-12)
    assert exported.loss == 0
    assert_runs(exported.xml)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("seed", range(3))
def test_the_reported_rate_is_that_of_the_file(collective, seed):
    network = uneven_mesh(3 + seed, seed)
    plan = allsum.plan(network, collective)
    for chunks in (None, 2 * len(network.ranks)):
        exported = export(plan, chunks=chunks)
        assert exported.rate == pytest.approx(rate_of(exported.xml, network))
        assert exported.loss == pytest.approx(1 - exported.rate / plan.rate, abs=1e-6)
        assert chunks or exported.loss < 0.01
        assert_runs(exported.xml)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("shape", ["hypercube:3", "line:6"])
def test_every_algorithm_keeps_to_its_links(algorithm, shape):
    plans = [allsum.plan(shape, algorithm=algorithm)]
    if algorithm in ("ring", "halving-doubling"):
        plans += [allsum.plan(shape, name, algorithm=algorithm) for name in COLLECTIVES[1:]]
    for plan in plans:
        exported = export(plan)
        assert rate_of(exported.xml, plan.network) == pytest.approx(plan.rate, rel=0.005)
        assert_runs(exported.xml)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_machines_and_switches(collective, path):
    assert_runs(export(allsum.plan(path, collective)).xml)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_gpu_adds_in_the_programs_order(algorithm):
    program = lower(allsum.plan("torus:3x3,uneven=2", algorithm=algorithm))
    direct = [(route[0], route[-1]) for route in program.routes]
    messages, _ = list_messages(program, direct, [1] * len(program.rates))
    added = {}
    for message in (each for each in messages if each.addend):
        for chunk in range(message.target[1], message.target[1] + message.count):
            added.setdefault((chunk, message.receiver), []).append(message.sender)
    assert added == {
        (chunk, rank): [edge.source for edge in node.reduce_children]
        for chunk, each in enumerate(program.slices())
        for rank, node in each.nodes.items()
        if node.reduce_children
    }


def test_one_machine_has_no_rate_to_lose():
    plan = allsum.plan({"ranks": ["a", "b", "c"], "machines": {"m": ["a", "b", "c"]}, "links": []})
    for exported in (export(plan), export(plan, chunks=200)):
        assert (exported.loss, exported.to_dict()["rate"]) == (0, None)
        assert_runs(exported.xml)


def test_blocks_are_shared_and_then_run_out():
    assert_runs(export(allsum.plan("star:36")).xml)
    with pytest.raises(allsum.InputError, match="blocks on a GPU"):
        export(allsum.plan("star:70", "all-gather"))


def test_no_name_reaches_the_file():
    plan = replace(allsum.plan("ring:3"), algorithm='"><evil a="&')
    assert re.fullmatch(r"\w+", fromstring(export(plan).xml).get("name"))


def test_the_command(tmp_path, capsys):
    plan, xml = str(tmp_path / "p.json"), tmp_path / "p.xml"
    allsum.plan("ring:4", "reduce-scatter").save(plan)
    assert main(["export", plan, "--format", "msccl", "-o", str(xml)]) == 0
    assert "not run on GPUs" in capsys.readouterr().out
    options = ["--runtime", "Microsoft", "--protocol", "ll128", "--out-of-place", "--json"]
    assert main(["export", plan, "-o", str(xml), *options]) == 0
    assert json.loads(capsys.readouterr().out)["runtimes"] == ["microsoft"]
    algo = fromstring(xml.read_text())
    assert (algo.get("proto"), algo.get("inplace")) == ("LL128", "0")
    assert main(["export", "--check", str(xml)]) == 0
    xml.write_text(xml.read_text().replace('type="rrc"', 'type="r"', 1))
    assert main(["export", "--check", str(xml)]) == 1


@pytest.mark.parametrize(
    ("collective", "options", "cause"),
    [
        ("broadcast", ["-o", "p.xml"], "not broadcast"),
        ("all-gather", ["-o", "p.xml", "--chunks", "6"], "multiple of 4"),
        ("all-reduce", ["-o", "p.xml", "--chunks", "0"], "from 1"),
        ("all-reduce", ["-o", "p.xml", "--runtime", "nccl"], "unknown runtime"),
        ("all-reduce", ["-o", "p.json"], "plan's own file"),
        ("all-reduce", ["-o", "missing/p.xml"], "no folder"),
        ("all-reduce", [], "-o FILE"),
        ("all-reduce", ["--check"], "not valid XML"),
    ],
)
def test_bad_requests_write_nothing(collective, options, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    allsum.plan("ring:4", collective).save("p.json")
    assert main(["export", "p.json", *options]) == 2
    assert cause in capsys.readouterr().err
    assert [path.read_text()[0] for path in tmp_path.iterdir()] == ["{"]


def test_the_releases_that_load_the_file_are_named(tmp_path, capsys):
    plan, xml = str(tmp_path / "p.json"), str(tmp_path / "p.xml")
    allsum.plan("ring:4", "reduce-scatter").save(plan)
    assert main(["export", plan, "-o", xml]) == 0
    text = capsys.readouterr().out
    assert "RCCL 2.15.5 to 2.27.7 (ROCm 5.5 to 7.2)" in text
    assert "NCCL 2.17 to 2.23" in text
    assert "microsoft/msccl" not in text
    assert main(["export", "--check", xml, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["versions"] == export(plan).check.versions
    assert export(plan, runtime="microsoft").check.versions == {
        "microsoft": "microsoft/msccl 0.7 to 0.7.4"
    }
