"""From trees and paths between hosts to a plan over ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from allsum.network.graph import Graph, Route
from allsum.planning.growth import centre
from allsum.planning.master import Column, Packing
from allsum.planning.problems import PathProblem, TreeProblem
from allsum.plans.collectives import Collective
from allsum.plans.model import Edges, Path, RouteTable, Tree

A = TypeVar("A")
B = TypeVar("B")

# The paths between hosts of a tree's edges, each in the direction that its data moves.
HostEdges = tuple[Route, ...]
HostPaths = dict[tuple[int, int], list[tuple[float, Route]]]


@dataclass(frozen=True, slots=True)
class HostTree:
    """A `Tree` whose root is a host and whose edges are paths of vertices."""

    rate: float
    root: int
    reduce: HostEdges | None
    broadcast: HostEdges | None


def host_trees(problem: TreeProblem, packing: Packing) -> list[HostTree]:
    """Read the trees out of a packing, pairing each reduce tree with a broadcast tree."""
    inward: dict[int, list[tuple[float, HostEdges]]] = {}
    outward: dict[int, list[tuple[float, HostEdges]]] = {}
    trees = []
    rated = zip(packing.rates.tolist(), packing.columns, strict=True)
    for rate, column in sorted(rated, key=lambda pair: (pair[1].depth, -pair[0])):
        index, root = divmod(column.group, len(problem.roots))
        direction = problem.directions[index]
        edges = _paths(direction, column)
        if problem.folded:
            root, edges = _centred(edges)
            trees.append(HostTree(rate, root, _turned(edges), edges))
        elif direction is problem.graph:
            outward.setdefault(int(problem.roots[root]), []).append((rate, edges))
        else:
            inward.setdefault(int(problem.roots[root]), []).append((rate, _turned(edges)))
    for root in sorted(inward.keys() | outward.keys()):
        if root in inward and root in outward:
            # The deepest of one direction go with the shallowest of the other.
            pairs = _overlay(inward[root], outward[root][::-1])
            trees += [HostTree(rate, root, up, down) for rate, up, down in pairs]
        else:
            trees += [HostTree(rate, root, up, None) for rate, up in inward.get(root, ())]
            trees += [HostTree(rate, root, None, down) for rate, down in outward.get(root, ())]
    return sorted(trees, key=lambda tree: tree.root)


def host_paths(problem: PathProblem, packing: Packing) -> HostPaths:
    """Read out of a packing each pair's paths, with the share of the pair's data on each."""
    paths: HostPaths = {}
    for rate, column in zip(packing.rates.tolist(), packing.columns, strict=True):
        (path,) = _paths(problem.graph, column)
        share = rate / (packing.rate * float(problem.share_of_group[column.group]))
        paths.setdefault((path[0], path[-1]), []).append((share, path))
    return paths


def lift_paths(
    graph: Graph, collective: Collective, root: int | None, paths: HostPaths, rate: float
) -> tuple[RouteTable, list[Path]]:
    """Give every pair of ranks the paths of its pair of hosts."""
    ranks = range(int(graph.weights.sum()))
    table, lifted = RouteTable(), []
    for near, far in itertools.product(ranks if root is None else [root], ranks):
        source, target = (far, near) if collective.inward else (near, far)
        start, end = graph.vertices[source], graph.vertices[target]
        if source != target:
            for share, path in [(1.0, (start,))] if start == end else paths[start, end]:
                route = table.add(graph.route(source, path, target))
                lifted.append(Path(share * rate / len(ranks), route))
    return table, lifted


def lift_trees(
    graph: Graph, collective: Collective, root: int | None, trees: Sequence[HostTree]
) -> tuple[RouteTable, list[Tree]]:
    """Choose a gateway in each machine for each tree, and hang the machine's other ranks on it."""
    table, lifted = RouteTable(), []
    busy = [0.0] * int(graph.weights.sum())
    pieces = _pieces(graph, collective, root, trees)
    for tree, root_rank in sorted(pieces, key=lambda piece: -piece[0].rate):
        gateways = [min(ranks, key=busy.__getitem__) for ranks in graph.members]
        if root_rank is not None:
            gateways[tree.root] = root_rank
        # Turns as a set root are fair already, and would only mislead the greedy choice.
        for rank in gateways:
            busy[rank] += tree.rate * (rank != root_rank)
        reduce = _edges(graph, table, tree.reduce, gateways, inward=True)
        broadcast = _edges(graph, table, tree.broadcast, gateways, inward=False)
        lifted.append(Tree(tree.rate, gateways[tree.root], reduce, broadcast))
    return table, sorted(lifted, key=lambda tree: tree.root)


def _pieces(
    graph: Graph, collective: Collective, root: int | None, trees: Sequence[HostTree]
) -> Iterator[tuple[HostTree, int | None]]:
    """Split trees so that each rank of a machine gets a turn. Yields the root rank, if set."""
    if root is None and not (collective.inward and collective.outward):
        for host, ranks in enumerate(graph.members):
            own = [(tree.rate, tree) for tree in trees if tree.root == host]
            for rate, tree, rank in _overlay(own, [(1.0, rank) for rank in ranks]):
                yield replace(tree, rate=rate), rank
        return
    fixed = None if root is None else graph.vertices[root]
    turns = max((len(r) for host, r in enumerate(graph.members) if host != fixed), default=1)
    total = sum(tree.rate for tree in trees)
    for tree in trees:
        count = max(1, math.ceil(tree.rate / total * turns - 1e-6))
        yield from [(replace(tree, rate=tree.rate / count), root)] * count


def _overlay(
    first: Sequence[tuple[float, A]], second: Sequence[tuple[float, B]]
) -> Iterator[tuple[float, A, B]]:
    """Lay two lists of weighted items side by side, stretching the second, and cut at every end."""
    ends = list(itertools.accumulate(weight for weight, _ in first))
    others = list(itertools.accumulate(weight for weight, _ in second))
    others = [end / others[-1] * ends[-1] for end in others]
    start, i, j = 0.0, 0, 0
    while i < len(ends) and j < len(others):
        end = min(ends[i], others[j])
        # Ends that differ by rounding leave a gap, which is skipped: no link may get more load.
        if end - start > ends[-1] * 1e-9 / max(len(ends), len(others)):
            yield end - start, first[i][1], second[j][1]
        start = end
        i, j = i + (ends[i] == end), j + (others[j] == end)


def _edges(
    graph: Graph, table: RouteTable, paths: HostEdges | None, gateways: list[int], inward: bool
) -> Edges | None:
    if paths is None:
        return None
    routes = [graph.route(gateways[path[0]], path, gateways[path[-1]]) for path in paths]
    for host, ranks in enumerate(graph.members):
        for rank in ranks:
            if rank != gateways[host]:
                route = graph.route(rank, [host], gateways[host])
                routes.append(route if inward else route[::-1])
    edges = np.full(len(routes) + 1, -1, dtype=np.int32)
    edges[[route[0 if inward else -1] for route in routes]] = [table.add(r) for r in routes]
    return edges


def _paths(graph: Graph, column: Column) -> HostEdges:
    """Return each edge of a column as the vertices that it passes."""
    tails = np.where(column.arcs >= 0, graph.tails[column.arcs], -1).tolist()
    heads = graph.heads[column.arcs[:, 0]].tolist()
    return tuple(
        (*(tail for tail in reversed(back) if tail >= 0), head)
        for back, head in zip(tails, heads, strict=True)
        if back[0] >= 0
    )


def _turned(edges: HostEdges) -> HostEdges:
    return tuple(path[::-1] for path in edges)


def _centred(edges: HostEdges) -> tuple[int, HostEdges]:
    """Move the root of a tree that points away from it to the tree's centre."""
    into = {path[-1]: path for path in edges}
    root = centre([into[host][0] if host in into else host for host in range(len(edges) + 1)])
    turned, host = [], root
    while host in into:
        turned.append(into.pop(host)[::-1])
        host = turned[-1][-1]
    return root, (*into.values(), *turned)
