"""What rank 0 concludes, against networks whose flows get their max-min fair rates."""

import itertools
import random

import networkx as nx
import pytest

import allsum
from allsum.runtime.discovery.schedule import measure_all, still_hold
from allsum.runtime.discovery.segments import Reachability
from allsum.runtime.discovery.to_network import to_network

MBIT = 125_000


class World:
    """Links are (machine or switch, switch or machine, Mbit/s[, latency]). Machines are numbers."""

    def __init__(self, links, noise=0.0, seed=0, flow_cap=None, shared=(), blocked=()):
        self.links, self.noise, self.rng = links, noise, random.Random(seed)
        self.flow_cap, self.shared, self.rounds = flow_cap, dict(shared), 0
        self.graph, self.nics = nx.Graph(), []
        for index, (*ends, rate, latency) in enumerate((*link, 1e-5)[:4] for link in links):
            ends = [(end, f"eth{index}") if isinstance(end, int) else end for end in ends]
            self.nics += [end for end in ends if isinstance(end, tuple)]
            self.graph.add_edge(*ends, index=index, rate=rate, latency=latency)
        trips = {
            (a, b): 2 * nx.shortest_path_length(self.graph, near, far, "latency")
            for (a, near), (b, far) in itertools.combinations(enumerate(self.nics), 2)
            if near[0] != far[0]
            and {near[0], far[0]} not in blocked
            and nx.has_path(self.graph, near, far)
        }
        self.reach = Reachability([machine for machine, _ in self.nics], trips)
        self.size = max(self.reach.machine_of) + 1

    def rates(self, flows):
        room, crossed = {}, []
        for number, flow in enumerate(flows):
            assert self.reach.trip(flow.source, flow.target) is not None
            route = nx.shortest_path(self.graph, self.nics[flow.source], self.nics[flow.target])
            crossed.append([("cap", number)])
            room["cap", number] = flow.streams * (self.flow_cap or 1e9)
            for a, b in itertools.pairwise(route):
                index, rate = self.graph[a][b]["index"], self.graph[a][b]["rate"]
                forwards = (a[0] if isinstance(a, tuple) else a) == self.links[index][0]
                key = self.shared.get(index, index), forwards
                room[key] = rate[not forwards] if isinstance(rate, tuple) else rate
                crossed[-1].append(key)
        rates = {}
        while len(rates) < len(flows):
            users = {}
            for number in set(range(len(flows))) - rates.keys():
                for key in crossed[number]:
                    users.setdefault(key, []).append(number)
            key = min(users, key=lambda key: room[key] / len(users[key]))
            share = room[key] / len(users[key])
            for number in users[key]:
                rates[number] = share
                for other in crossed[number]:
                    room[other] -= share
        return [MBIT * rates[number] * self._jitter() for number in range(len(flows))]

    def _jitter(self):
        stalled = self.noise and self.rng.random() < 0.02
        return (0.7 if stalled else 1.0) * (1 + self.noise * self.rng.uniform(-1, 0.3))

    def run(self, experiment):
        try:
            flows = next(experiment)
            while True:
                self.rounds += 1
                flows = experiment.send(self.rates(flows))
        except StopIteration as stop:
            return stop.value

    def measure(self):
        self.trees = self.run(measure_all(self.reach, lambda: False))
        return to_network(range(self.size), self.nics, self.trees)

    def truth(self):
        ends = {str(end) for link in self.links for end in link[:2]}
        ranks = [str(rank) for rank in range(self.size)]
        links = [{"between": link[:2], "bandwidth": f"{link[2]} Mbit/s"} for link in self.links]
        return {"ranks": ranks, "switches": sorted(ends - set(ranks)), "links": links}


def speeds(network):
    return sorted(link.bandwidth / MBIT for link in network.links)


def star(count, rate, switch="s"):
    return [(rank, switch, rate) for rank in range(count)]


def racks(count, each, uplink, latency=1e-5):
    """Ranks are dealt out to the racks in turn."""
    nics = [(rank, f"s{rank % count}", 200) for rank in range(count * each)]
    if count == 2:
        return [*nics, ("s0", "s1", uplink, latency)]
    return [*nics, *((f"s{rack}", "core", uplink, latency) for rack in range(count))]


NETWORKS = {
    "cable": [(0, 1, 100)],
    "parallel cables": [(0, 1, 1000), (0, 1, 2000)],
    "ring": [(rank, (rank + 1) % 8, 100) for rank in range(8)],
    "mesh": [(a, b, 50 * (a + b)) for a, b in itertools.combinations(range(4), 2)],
    "switch": star(8, 100),
    "big switch": star(33, 100),
    "rails": star(4, 100) + star(4, 300, "t"),
    "two nics on a switch": star(3, 100) * 2,
    "one fast port": [*star(4, 100), (4, "s", 300)],
    "slow nics": [*star(10, 100), (10, "s", 20), (11, "s", 50)],
    "switch and cables": [*star(6, 20), (0, 1, 200), (2, 3, 200), (1, 4, 400)],
    "two racks": racks(2, 3, 20),
    "two pairs": racks(2, 2, 100),
    "oversubscribed": racks(4, 6, 300),
    "eight racks": racks(8, 8, 400),
    "two sites": racks(2, 3, 100, 0.025),
    "three sites": racks(3, 2, 50, 0.01),
    "a pair far away": [*star(10, 200), (10, "t", 200), (11, "t", 200), ("s", "t", 40)],
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("noise", [0.0, 0.04])
def test_the_links_are_found_as_they_are(name, noise):
    world = World(NETWORKS[name], noise)
    found, truth = world.measure(), allsum.load_network(world.truth())
    assert speeds(found) == pytest.approx(speeds(truth), rel=0.05 if noise else 1e-9)
    assert len(set(speeds(found))) == len(set(speeds(truth)))
    assert len(found.switches) == len(truth.switches)
    assert world.run(still_hold(world.trees, world.reach))


def test_close_rates_are_told_apart_unless_the_noise_is_as_large():
    rates = [45, 50, 91, 100, 105]
    line = [(rank, rank + 1, rate) for rank, rate in enumerate(rates)]
    assert speeds(World(line).measure()) == rates
    assert len(set(speeds(World(line, noise=0.08).measure()))) < len(rates)


def test_racks_get_their_own_members():
    found = World(racks(4, 6, 300)).measure()
    members = {}
    for link in found.links:
        if link.source < 24:
            members.setdefault(link.target, []).append(link.source)
    assert sorted(members.values()) == [list(range(first, 24, 4)) for first in range(4)]


def test_a_plain_switch_takes_few_rounds_however_large():
    world = World(star(64, 100), noise=0.04)
    assert speeds(world.measure()) == [100] * 64
    assert world.rounds <= 8


def test_latency_lies_where_it_arises():
    found = World(racks(2, 3, 100, 0.025)).measure()
    assert sorted(link.latency for link in found.links) == pytest.approx([1e-5] * 6 + [0.025])


def test_streams_are_added_until_the_link_is_full():
    (link,) = World([(0, 1, 1000, 0.025)], flow_cap=100).measure().links
    assert (link.bandwidth, link.streams) == (1000 * MBIT, 16)
    (link,) = World([(0, 1, 100, 0.005)], flow_cap=10).measure().links
    assert (link.bandwidth, link.streams) == (100 * MBIT, 16)
    assert {link.streams for link in World(star(4, 100)).measure().links} == {1}


def test_a_lopsided_link_is_two_one_way_links():
    found = World([(0, 1, (100, 5))]).measure()
    assert [(each.source, each.bandwidth / MBIT, each.duplex) for each in found.links] == [
        (0, 100, False),
        (1, 5, False),
    ]


def test_a_tunnel_over_a_cable_is_not_counted_twice():
    assert speeds(World([(0, 1, 100), (0, 1, 100)], shared={1: 0}).measure()) == [50, 50]


def test_a_pair_with_no_path_gets_no_link():
    found = World(star(3, 100), blocked=[{0, 2}]).measure()
    assert [(link.source, link.target) for link in found.links] == [(0, 1), (1, 2)]
    assert speeds(found) == [50, 50]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (star(6, 100), star(6, 200)),
        (star(5, 100), [*star(4, 100), (4, "s", 40)]),
        (racks(2, 3, 20), racks(2, 3, 60)),
        (star(6, 200), racks(2, 3, 20)),
        ([(0, 1, 100), (1, 2, 100)], [(0, 1, 100), (1, 2, 50)]),
    ],
)
def test_a_change_is_noticed(before, after):
    old, new = World(before), World(after)
    old.measure()
    assert not new.run(still_hold(old.trees, new.reach))


def random_links(rng):
    size = rng.randint(3, 8)
    rates = [20, 50, 100, 200, 400]
    links = [(rank, "s", rng.choice(rates[:3])) for rank in range(size)]
    if rng.random() < 0.5:
        links += [(rank, "t", 100) for rank in rng.sample(range(size), 3)]
    return links + [(*rng.sample(range(size), 2), rng.choice(rates)) for _ in range(size // 2)]


@pytest.mark.parametrize("seed", range(25))
def test_random_mixtures_plan_as_their_truth_does(seed):
    world = World(random_links(random.Random(seed)), noise=0.04, seed=seed)
    assert allsum.plan(world.measure()).rate == pytest.approx(
        allsum.plan(world.truth()).rate, rel=0.08
    )
