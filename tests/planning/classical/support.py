"""Builds classical plans, and runs any plan of trees on arrays with no help from the verifier."""

import random

import numpy as np

from allsum.network import Link, Network, load_network
from allsum.planning.classical import BUILDERS
from allsum.planning.task import Task


def build(name, network, collective="all-reduce", root=0, size_bytes=None):
    return BUILDERS[name](Task.of(load_network(network), collective, root), size_bytes)


def shuffled(shape, seed=0):
    """Return a shape of single ranks with its ranks and links in a random order."""
    network, rng = load_network(shape), random.Random(seed)
    count = len(network.ranks)
    moved = [*rng.sample(range(count), count), *range(count, len(network.names))]
    links = [
        Link(moved[x.source], moved[x.target], x.bandwidth, 0, x.duplex) for x in network.links
    ]
    return Network(network.ranks, rng.sample(links, len(links)), network.switches)


def all_reduce(plan, lengths):
    """Return random inputs of these lengths side by side, and what each rank ends up with."""
    trees, count = list(plan.trees), len(plan.network.ranks)
    ends = np.cumsum([tree.rate for tree in trees]) / plan.nominal_rate
    owner = np.concatenate([np.searchsorted(ends, (np.arange(n) + 0.5) / n) for n in lengths])
    inputs = np.random.default_rng(count).integers(1, 1000, (len(owner), count))
    sources, targets = (np.array([*(r[end] for r in plan.routes), -1]) for end in (0, -1))
    above = targets[np.array([tree.reduce for tree in trees])][owner]
    feeder = sources[np.array([tree.broadcast for tree in trees])][owner]

    # Whatever is not at a rank without a parent moves one edge on.
    held, (element, rank) = np.zeros_like(inputs), np.indices(inputs.shape).reshape(2, -1)
    values = inputs.ravel()
    for _ in range(count):
        rests = above[element, rank] < 0
        np.add.at(held, (element[rests], rank[rests]), values[rests])
        element, rank, values = element[~rests], above[element, rank][~rests], values[~rests]
    origin = np.where(feeder < 0, np.arange(count), feeder)
    for _ in range(count.bit_length()):
        origin = np.take_along_axis(origin, origin, axis=1)
    return inputs.T, np.take_along_axis(held, origin, axis=1).T
