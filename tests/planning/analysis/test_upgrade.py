import json
from dataclasses import replace

import pytest
from planning import reference

import allsum
from allsum.cli import main
from allsum.network import Link, Machine, Network, load_network
from allsum.planning.analysis.outage import without
from allsum.planning.analysis.upgrade import LinkBundle, advise


def bundle_of(network, arc):
    duplex = any(link.duplex for link in network.arcs[arc])
    return LinkBundle(*(sorted(arc) if duplex else arc), duplex)


def true_gain(network, collective, links):
    arcs, hosts = {arc for link in links for arc in link.arcs}, network.hosts
    faster = [
        replace(x, bandwidth=x.bandwidth * (1 + ((hosts[x.source], hosts[x.target]) in arcs)))
        for x in network.links
    ]
    rates = [
        reference.flow_rate(n, collective, 0) for n in (replace(network, links=faster), network)
    ]
    return rates[0] / rates[1] - 1


@pytest.mark.parametrize("seed", range(12))
def test_gains_agree_with_a_flow_programme(seed):
    network = reference.random_network(seed, max_ranks=4)
    collective = ("all-reduce", "all-gather", "broadcast", "all-to-all")[seed % 4]
    plan = allsum.plan(network, collective)
    found = {upgrade.links[0]: upgrade for upgrade in advise(plan).upgrades()}
    bounded = {upgrade.links[0]: upgrade for upgrade in advise(plan, seed % 2).upgrades()}
    for link in {bundle_of(network, arc) for arc in network.arcs}:
        gain = true_gain(network, collective, [link])
        assert (found[link].exact if link in found else 0) == pytest.approx(gain, abs=2e-5)
        if link in found:
            assert bounded[link].least - 1e-6 <= gain <= bounded[link].most + 1e-6


@pytest.mark.parametrize("replans", [None, 3])
def test_a_set_is_named_when_no_single_link_helps(replans):
    network = load_network("ring:6")
    advice = advise(allsum.plan(network, "all-gather"), replans)
    assert advice.no_single_link_helps
    assert len(advice.together.links) == (6 if replans else 3)
    gain = true_gain(network, "all-gather", advice.together.links)
    assert 0 < advice.together.exact == pytest.approx(gain)


def test_a_large_network_is_not_planned_again(monkeypatch):
    plan = allsum.plan("ring:100")
    monkeypatch.setattr("allsum.planning.analysis.replanner.best_rate", None)
    upgrades = advise(plan).upgrades()
    assert len(upgrades) == 100
    assert (upgrades[0].exact, upgrades[0].most) == (None, pytest.approx(0.01, rel=1e-3))


NAMED = Network(
    ("a-1", "a", "1-b", "b"),
    (
        *(Link(rank, 4, 8.0) for rank in range(3)),
        *(Link(0, 1, 1.0), Link(1, 0, 2.0), Link(0, 3, 3.0), Link(1, 2, 4.0), Link(5, 0, 5.0)),
    ),
    ("s",),
    (Machine("m", (3,)),),
)


@pytest.mark.parametrize(
    ("failures", "gone"),
    [
        (["a-1,a"], [3, 4]),
        ([" a <-> a-1 "], [3, 4]),
        (["a-1-a"], [3, 4]),
        (["a:a-1#2"], [4]),
        (["s"], [0, 1, 2]),
        (["a s", "b,a-1", "a,s"], [1, 5]),
    ],
)
def test_ways_to_name_a_link(failures, gone):
    kept = tuple(link for index, link in enumerate(NAMED.links) if index not in gone)
    assert without(NAMED, failures).links == kept


def test_a_name_may_end_in_a_separator():
    links = (Link(0, 1, 1.0), Link(1, 2, 1.0), Link(0, 2, 1.0))
    network = Network(("a-", "b:", "c"), links)
    assert without(network, ["a- <-> b:"]).links == links[1:]


@pytest.mark.parametrize("link", ["t<->h[0]", "t-h[0]", "t:h[0]#1"])
def test_a_link_whose_end_has_brackets_is_no_host_list(link):
    links = (Link(0, 1, 1.0), Link(1, 2, 1.0), Link(0, 2, 1.0))
    assert without(Network(("t", "h[0]", "h[1]"), links), [link]).links == links[1:]


def test_one_direction_can_fail():
    arcs = without(NAMED, ["s->a"]).arcs
    assert set(NAMED.arcs) - set(arcs) == {(4, 1)}


@pytest.mark.parametrize(
    ("failures", "cause"),
    [
        (["a-1-b"], "several links"),
        (["a,B"], "no node 'B'; did you mean 'b'"),
        (["a,b"], "no link leads from 'a' to 'b'; 'a' has links to"),
        (["a,s#2"], "from 1 to 1"),
        (["c"], "not a link"),
        ([""], "not a link"),
        (["s", "a,1-b"], "cuts the network.*'1-b'"),
    ],
)
def test_bad_failures(failures, cause):
    with pytest.raises(allsum.InputError, match=cause):
        without(NAMED, failures)


def test_the_command(capsys):
    assert main(["plan", "ring:4", "--without", "r0,r1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rate"], report["loss"]) == pytest.approx((1.25e8, 0.25))
    assert {upgrade["gain"] for upgrade in report["upgrades"]} == {0}
    assert report["upgrade_together"]["gain"] == pytest.approx(1)
    assert main(["plan", "ring:4", "--without", "r0,r1"]) == 0
    text = capsys.readouterr().out
    assert "the failure costs 25%" in text
    assert "Doubling all links together gains 100%" in text
    assert main(["plan", "ring:4", "--without", "r0,r1", "--without", "r2,r3"]) == 2
    assert "--without: that cuts" in capsys.readouterr().err
