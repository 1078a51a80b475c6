"""Classes of links and single failures, against a flow programme on networks changed by hand."""

import json
from dataclasses import replace

import pytest
from network.samples import SAMPLES
from planning import reference

import allsum
from allsum.cli import main
from allsum.network import Link, Network, load_network
from allsum.planning.analysis import failures
from allsum.planning.analysis.class_upgrade import advise_classes
from allsum.planning.analysis.failures import single_failures
from allsum.planning.analysis.layers import Layers
from allsum.planning.analysis.outage import without
from allsum.planning.analysis.replanner import Replanner
from allsum.planning.analysis.speeds import with_speeds
from allsum.planning.progress import ProgressMonitor

COLLECTIVES = ("all-reduce", "all-gather", "broadcast", "all-to-all")


def report(capsys, *arguments):
    assert main(["plan", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("shape", "classes"),
    [
        ("ring:4", {"direct links": 4}),
        ("fat-tree:2x2x3,ports=2", {"NICs": 24, "uplinks": 4, "core links": 2}),
        ("servers:3x2,inner=9GB/s", {"inner links": 6, "NICs": 3}),
        ("dragonfly:5x4x2", {"NICs": 40, "local links": 30, "uplinks": 10}),
        ("sites:3x2", {"NICs": 6, "uplinks": 3}),
    ],
)
def test_the_classes_of_shapes(shape, classes):
    assert {each.name: each.cables for each in Layers.of(load_network(shape)).classes} == classes


@pytest.mark.parametrize("kind", ["nccl", "nvidia-smi"])
def test_the_classes_of_real_servers(kind, tmp_path):
    (tmp_path / "server").write_text(SAMPLES[kind])
    layers = Layers.of(load_network(tmp_path / "server", fabric="fat-tree:2x2@1GB/s"))
    assert list(layers.servers) == ["m0", "m1", "m2", "m3"]
    *_, pcie, nics, uplinks = layers.classes
    assert (pcie.name, nics.name, uplinks.name) == ("PCIe links", "NICs", "uplinks")
    assert (nics.slowest, nics.fastest, uplinks.cables) == (1e9, 1e9, 2)


@pytest.mark.parametrize("seed", range(8))
def test_the_gain_of_each_class(seed):
    network = load_network(f"fat-tree:2x2,spines=2,oversubscription=2,uneven=3,seed={seed}")
    collective = COLLECTIVES[seed % 4]
    plan, rate = allsum.plan(network, collective), reference.flow_rate(network, collective, 0)
    planned, bounded = (advise_classes(Replanner(plan), n).upgrades for n in (None, 0))
    for is_nic, exact, rough in zip((True, False), planned, bounded, strict=True):
        links = [
            replace(x, bandwidth=x.bandwidth * (1 + ((x.source < 4) == is_nic)))
            for x in network.links
        ]
        faster = replace(network, links=links)
        assert with_speeds(network, ["nic=2x" if is_nic else "Uplinks = 2x"]) == faster
        gain = reference.flow_rate(faster, collective, 0) / rate - 1
        assert exact.exact == pytest.approx(gain, abs=2e-5)
        assert rough.least - 1e-6 <= gain <= rough.most + 1e-6


@pytest.mark.parametrize("collective", [*COLLECTIVES, "reduce", "gather"])
@pytest.mark.parametrize(
    "shape", ["servers:2x2,inner=1.5Gbit/s", "fat-tree:2x2,gpus=2,oversubscription=3:2"]
)
def test_symmetry_settles_the_gains_with_no_new_plan(shape, collective, monkeypatch):
    monkeypatch.delattr(Replanner, "replan")
    network = load_network(shape)
    rate = reference.flow_rate(network, collective, 3)
    for upgrade in advise_classes(Replanner(allsum.plan(network, collective, root=3))).upgrades:
        faster = with_speeds(network, [f"{upgrade.classes[0].name}=2x"])
        gain = reference.flow_rate(faster, collective, 3) / rate - 1
        assert upgrade.exact == pytest.approx(gain, abs=2e-5)


def test_the_gain_of_all_nics_is_known_for_128_servers():
    plan = allsum.plan("servers:128x8@400Gbit/s,ports=8,inner=450GB/s")
    nics = advise_classes(Replanner(plan)).best
    # Then the inner links limit: a tree has 7 edges in each server, and 127 more between them.
    assert nics.exact == pytest.approx(1024 * 450e9 / (2 * 1023) / plan.rate - 1, abs=2e-5)
    assert (nics.classes[0].name, nics.then.name) == ("NICs", "inner links")


def test_dimensions_of_astra_sim_are_classes(tmp_path):
    text = "topology: [Switch, Switch]\nnpus_count: [4, 2]\nbandwidth: [400, 50]\n"
    (tmp_path / "network.yml").write_text(text)
    classes = Layers.of(load_network(tmp_path / "network.yml")).classes
    assert [(x.name, x.cables) for x in classes] == [(f"dimension {d} links", 8) for d in (0, 1)]


def test_classes_that_tie_are_doubled_together(capsys):
    found = report(capsys, "fat-tree:2x2,uplink=1Gbit/s", "--collective", "broadcast")
    assert [each["gain"] for each in found["classes"]] == [0, 0]
    assert set(found["classes_together"]["classes"]) == {"NICs", "uplinks"}
    assert found["classes_together"]["gain"] == 1


def test_the_next_limit_is_named(capsys):
    found = report(capsys, "sites:2x2,uplink=800Mbit/s", "--collective", "broadcast")
    uplinks = found["classes"][1]
    assert (uplinks["gain"], uplinks["then"]) == (pytest.approx(0.25), "NICs")


def test_the_slowest_of_a_class_can_be_replaced(capsys):
    mixed = with_speeds(load_network("star:5"), ["r0=0.5x", "r1,s0=500Mbit/s"])
    assert with_speeds(mixed, ["slowest-NICs=1Gbit/s"]) == load_network("star:5")
    found = report(capsys, "sites:2x3", "--with", "uplinks=150Mbit/s")
    assert (found["gain"], found["loss"]) == (pytest.approx(0.5), 0)


@pytest.mark.parametrize("seed", range(12))
def test_no_cable_is_worse_than_the_worst_found(seed, monkeypatch):
    monkeypatch.setattr(failures, "ALWAYS_TRIED", 0)
    network, collective = reference.random_network(seed, max_ranks=4), COLLECTIVES[seed % 4]
    if len(set(network.hosts[: len(network.ranks)])) == 1:
        network = load_network(f"complete:4,uneven=4,seed={seed}")
    found = single_failures(Replanner(allsum.plan(network, collective)))
    rate, losses, cuts = reference.flow_rate(network, collective, 0), [0.0], False
    for index in range(len(network.links)):
        try:
            rest = replace(network, links=network.links[:index] + network.links[index + 1 :])
        except allsum.InputError:
            cuts = True
        else:
            losses.append(1 - reference.flow_rate(rest, collective, 0) / rate)
    cables = [failure for failure in found.tried if failure.kind == "link"]
    assert found.untried == 0
    assert any(failure.lost_ranks for failure in cables) == cuts
    assert cables[0].cost >= max(losses) - 3e-5
    for failure in (each for each in found.tried if each.rate and not each.lost_ranks):
        after = reference.flow_rate(without(network, [failure.name]), collective, 0)
        assert failure.loss.exact == pytest.approx(max(0, 1 - after / rate), abs=3e-5)


def test_alike_failures_are_tried_once(capsys):
    options = "--collective", "all-to-all", "--failures"
    found = report(capsys, "fat-tree:3x2,spines=2", *options)
    rows = {x["name"]: (x["alike"], x["lost_ranks"]) for x in found["failures"]}
    assert rows == {
        "s0": (3, 2),
        "s3": (2, 0),
        "r0": (6, 1),
        "r0 <-> s0": (6, 1),
        "s0 <-> s3": (6, 0),
    }
    # Each leaf sends 8 sixths of a buffer and each rank 5, so half the uplinks leave 5/8.
    assert found["worst_failure"]["loss"] == pytest.approx(3 / 8)


def test_what_time_does_not_allow_is_counted(capsys):
    found = report(capsys, "ring:5,uneven=2", "--failures", "--time-limit", "0")
    listed = sum(failure["alike"] for failure in found["failures"])
    assert found["failures_untried"] >= 5
    assert listed + found["failures_ruled_out"] + found["failures_untried"] == 10


@pytest.mark.parametrize(
    ("shape", "failed", "lost", "like"),
    [
        ("ring:5", "r2", ["r2"], "line:4"),
        ("complete:5", "r[1-2]", ["r1", "r2"], "complete:3"),
        ("servers:3x2,inner=9GB/s", "m0", ["r0", "r1"], "servers:2x2,inner=9GB/s"),
        ("servers:3x2", "m0", ["r0", "r1"], "servers:2x2"),
        ("servers:3x2", "r0", ["r0"], "star:3"),
        ("star:2 --machines 3 --nic 1Mbit/s", "m1", ["m1/r0", "m1/r1"], None),
    ],
)
def test_a_failed_node_takes_its_ranks(shape, failed, lost, like, capsys):
    found = report(capsys, *shape.split(), "--without", failed, "--upgrades", "0")
    assert found["lost_ranks"] == lost
    assert found["rate"] == pytest.approx(allsum.plan(like).rate if like else 2.5e5)


def test_a_switch_that_cuts_ranks_off_is_answered_and_ends_with_an_error(capsys):
    assert main(["plan", "fat-tree:3x2", "--without", "s1", "--json"]) == 2
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert found["lost_ranks"] == ["r2", "r3"]
    assert found["rate"] == pytest.approx(allsum.plan("fat-tree:2x2").rate)
    assert "'r2', 'r3'" in printed.err
    named = report(capsys, "fat-tree:3x2", "--without", "s1", "--without", "r[2-3]")
    assert named["rate"] == found["rate"]


@pytest.mark.parametrize(("slower", "kept"), [("r0", ("r2", "r3")), ("r3", ("r0", "r1"))])
def test_of_two_equal_parts_the_faster_goes_on(slower, kept):
    network = with_speeds(load_network("fat-tree:2x2"), [f"{slower}=0.5x"])
    assert without(network, ["s2"]).ranks == kept


def test_failures_are_of_real_parts(tmp_path, capsys):
    (tmp_path / "server").write_text(SAMPLES["nccl"])
    options = "--machines", "2", "--nic", "1GB/s", "--failures", "--upgrades", "0"
    found = report(capsys, str(tmp_path / "server"), *options)["failures"]
    assert {"NIC", "CPU"} <= {failure["kind"] for failure in found}
    assert [x["name"] for x in found if x["kind"] == "switch"] == ["network"]
    links = [("a", "a/out"), ("a/out", "b/in"), ("b/in", "b"), ("b", "a")]
    cables = [{"from": a, "to": b, "bandwidth": "1GB/s"} for a, b in links]
    file = {"ranks": ["a", "b"], "switches": ["a/out", "b/in"], "links": cables}
    (tmp_path / "pairs.json").write_text(json.dumps(file))
    found = report(capsys, str(tmp_path / "pairs.json"), "--failures")["failures"]
    assert {x["name"] for x in found} == {"a", "b", "a/out -> b/in", "b -> a"}


def test_a_size_is_timed_before_and_after(capsys):
    asked = "ring:4", "--size", "1MiB", "--upgrades", "0"
    changed = report(capsys, *asked, "--with", "direct=2x")
    assert changed["time"] < changed["intact_time"] == report(capsys, *asked)["time"]


def test_the_root_keeps_its_name(capsys):
    options = "--collective", "scatter", "--root", "r3", "--without", "r0"
    assert report(capsys, "line:5", *options)["root"] == "r3"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--without", "s0"], "no two ranks are connected"),
        (["--without", "r0", "--collective", "reduce"], "'r0' is the root"),
        (["--without", "r0,s0"], "name the ranks that are cut off"),
        (["--without", "r[2-4]"], "no node 'r3'"),
        (["--without", "r0<->r[7]"], "no node 'r[7]'"),
        (["--with", "uplinks=2x"], "classes of links are: NICs"),
        (["--with", "NICs"], "like NICs=800Gbit/s"),
        (["--with", "NICs=0x"], "more than 0"),
        (["--with", "NICs=2"], "unit"),
        (["--with", "r0->s0=2x"], "both directions"),
        (["--failures", "--algorithm", "ring"], "leave --algorithm out"),
    ],
)
def test_bad_questions(options, cause, capsys):
    assert main(["plan", "star:3", *options]) == 2
    assert cause in capsys.readouterr().err


def test_the_links_of_a_rank_in_a_machine_are_its_machines():
    network = load_network("servers:3x2")
    assert with_speeds(network, ["r0=2x"]) == with_speeds(network, ["m0=2x"]) != network


def test_progress_is_of_the_plan_and_not_of_the_upgrades_that_are_tried():
    plan, seen = allsum.plan("ring:4,uneven=3"), []
    replanner = Replanner(plan, ProgressMonitor(callback=seen.append))
    assert replanner.replan(with_speeds(plan.network, ["direct=2x"])).rate > plan.rate
    assert {(state.rate, state.bound) for state in seen} == {(plan.rate, plan.tree_bound)}


def test_the_same_cables_between_gpus_have_their_own_name():
    network = load_network("ring:4")
    found = [Layers.of(replace(network, gpus=gpus)).classes[0].name for gpus in (False, True)]
    assert found == ["direct links", "GPU links"]


def test_a_link_to_a_machine_is_all_cables_to_it_and_to_its_ranks():
    links = [{"between": [end, "c"], "bandwidth": "1GB/s"} for end in ("m", "a")]
    machines = {"m": ["a", "b"]}
    network = load_network({"ranks": ["a", "b", "c"], "machines": machines, "links": links})
    for change, speeds in (("c <-> m=2x", [2e9, 2e9]), ("c <-> a=2x", [1e9, 2e9])):
        assert [link.bandwidth for link in with_speeds(network, [change]).links] == speeds


def test_a_class_holds_both_directions_of_a_cable_or_neither():
    ring = load_network("ring:3")
    network = replace(ring, links=(*ring.links, Link(0, 1, 1e9, duplex=False)))
    slowest = Layers.of(network).upgradable[1]
    assert (slowest.name, slowest.cables, slowest.arcs.sum()) == ("slowest direct links", 2, 4)


def test_a_rank_that_can_only_receive_is_lost_to_a_broadcast_too():
    links = Link(0, 1, 1e9), Link(1, 2, 1e6), Link(0, 2, 2e9, duplex=False)
    plan = allsum.plan(Network(("a", "b", "c"), links), "broadcast")
    found = {failure.name: failure for failure in single_failures(Replanner(plan)).tried}
    assert found["b <-> c"].lost_ranks == 1
