from xml.etree.ElementTree import fromstring

import numpy as np
import pytest
from planning.reference import random_network

import allsum
from allsum.network import load_network
from allsum.report import drawing
from allsum.report.drawing import draw_network, draw_plan

SHAPES = [
    *("line:1", "line:2", "line:7", "ring:40", "cycle:5", "complete:9", "hypercube:3", "torus:3x5"),
    *("torus:3x3x3", "star:60", "rails:4x2", "sites:3x2", "fat-tree:2x4x8,spines=2"),
    *("rail-optimised:4x4,inner=9GB/s", "dragonfly:3x2x2", "servers:3x4"),
]


@pytest.mark.parametrize("network", [*SHAPES, *map(random_network, range(12))])
def test_every_vertex_has_a_place_of_its_own(network):
    network = load_network(network)
    figure = draw_network(network)
    root = fromstring(figure.svg())
    marks = root.find(".//*[@class='nodes']")
    assert len(marks) == len(set(network.hosts))
    spots = np.array([[float(m.get(f"c{axis}") or m.get(axis)) for axis in "xy"] for m in marks])
    apart = np.linalg.norm(spots[:, None] - spots, axis=2) + 1e9 * np.eye(len(spots))
    assert apart.min() > 8
    assert np.ptp(spots[:, 0]) < figure.width
    assert np.ptp(spots[:, 1]) < figure.height
    assert len(root.find(".//*[@class='links']")) == len(set(map(frozenset, network.arcs)))


def test_a_notebook_draws_networks_and_plans():
    plan = allsum.plan("sites:2x3")
    assert "s0 → s1: 100% of 100 Mbit/s" in "".join(fromstring(plan._repr_svg_()).itertext())
    assert "s0 → s1: 100 Mbit/s" in "".join(fromstring(plan.network._repr_svg_()).itertext())


def test_too_many_links_keep_the_limiting_ones(monkeypatch):
    monkeypatch.setattr(drawing, "MOST_LINKS", 2)
    svg = draw_plan(allsum.plan("sites:2x3")).svg()
    assert "s0 → s1: 100%" in svg
    assert "5 emptier links not drawn" in svg
