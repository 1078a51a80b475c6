"""Checks a plan from first principles: no solver, and no trust in whoever made it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from allsum.network import format_bandwidth
from allsum.network.documents import FilePath, place
from allsum.network.graph import Ints
from allsum.network.model import quote_some
from allsum.plans.collectives import COLLECTIVES
from allsum.plans.model import Edges, InvalidPlanError, Plan, finite_or_none
from allsum.plans.reader import load_plan
from allsum.plans.traffic import arc_loads, arcs_of

TOLERANCE = 1e-8
MAX_PROBLEMS = 10
# Checking the certificate takes a table of hosts by vertices, and a pass over it for each arc.
MAX_PRICED_CELLS = 2**25


@dataclass(frozen=True, slots=True)
class Verdict:
    """What `verify` found. The rate and the bounds are None unless the plan is valid."""

    problems: tuple[str, ...] = ()
    rate: float | None = None
    tree_bound: float | None = None
    cut_bound: float | None = None
    optimal: bool = False

    @property
    def valid(self) -> bool:
        """Whether the plan passed every check."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.valid

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict as JSON can hold it."""
        rates = {"rate": self.rate, "tree_bound": self.tree_bound, "cut_bound": self.cut_bound}
        return {
            "valid": self.valid,
            **{key: rate and finite_or_none(rate) for key, rate in rates.items()},
            "optimal": self.optimal,
            "problems": list(self.problems),
        }


def verify(plan: Plan | FilePath) -> Verdict:
    """Check that the plan computes its collective at its rate, and work out its bounds afresh."""
    if not isinstance(plan, Plan):
        try:
            plan = load_plan(plan)
        except InvalidPlanError as error:
            return Verdict((str(error),))
    # Each check may rely on those before it.
    for check in (_header, _routes, _rates, _trees, _shares, _pairs, _loads, _certificate):
        if problems := tuple(islice(check(plan), MAX_PROBLEMS)):
            return Verdict(problems)
    return Verdict((), plan.rate, plan.tree_bound, plan.cut_bound, plan.optimal)


def load_verified_plan(source: Plan | FilePath) -> Plan:
    """Return the plan if it is valid; otherwise raise `InputError` with the cause."""
    if isinstance(source, Plan):
        _require_valid(source)
        return source
    plan = load_plan(source)
    with place(source):
        _require_valid(plan)
    return plan


def _require_valid(plan: Plan) -> None:
    if problems := verify(plan).problems:
        raise InvalidPlanError(f"the plan is not valid: {problems[0]}")


def _header(plan: Plan) -> Iterator[str]:
    collective = COLLECTIVES.get(plan.collective)
    if collective is None:
        yield f"unknown collective {plan.collective!r}"
        return
    if collective.rooted and plan.root not in range(len(plan.network.ranks)):
        yield f"{collective.name} needs one of the ranks as its root"
    if not collective.rooted and plan.root is not None:
        yield f"{collective.name} has no root"
    if plan.trees if collective.personal else plan.paths:
        yield f"{collective.name} takes {'paths' if collective.personal else 'trees'} only"
    if plan.graph.host_count == 1:
        if plan.rate != math.inf:
            yield "all ranks are on one machine, so the rate must be unbounded (null)"
    elif not 0 < plan.rate < math.inf:
        yield f"the rate {plan.rate} must be finite and above zero"


def _routes(plan: Plan) -> Iterator[str]:
    names, graph = plan.network.names, plan.graph
    for route in plan.routes:
        if len(route) < 2 or min(route) < 0 or max(route) >= len(names):
            yield f"the route {route} is not a list of the network's nodes"
            continue
        if max(route[0], route[-1]) >= len(plan.network.ranks) or route[0] == route[-1]:
            fault = "does not lead from one rank to another"
        elif len(set(route)) < len(route):
            fault = "passes through a node twice"
        else:
            try:
                arcs_of(graph, route)
                continue
            except KeyError as missing:
                tail, head = (names[graph.nodes[vertex]] for vertex in missing.args[0])
                fault = f"needs a link from {tail!r} to {head!r}, and the network has none"
        yield f"the edge {[names[node] for node in route]} {fault}"


def _rates(plan: Plan) -> Iterator[str]:
    for index, rate in enumerate(plan.rates):
        if not 0 <= rate <= plan.nominal_rate * (1 + TOLERANCE):
            yield f"trees[{index}]: its rate {rate} is not between zero and the plan's rate"
    for index, path in enumerate(plan.paths):
        if path.route not in range(len(plan.routes)):
            yield f"trees[{index}]: there is no route {path.route}"


def _trees(plan: Plan) -> Iterator[str]:
    collective = COLLECTIVES[plan.collective]
    # The extra entry is what an edge of -1 picks.
    starts = np.array([*(route[0] for route in plan.routes), -1])
    ends = np.array([*(route[-1] for route in plan.routes), -1])
    for index, tree in enumerate(plan.trees):
        if tree.root not in range(len(plan.network.ranks)):
            yield f"trees[{index}]: its root {tree.root} is not a rank"
            continue
        for phase, edges, wanted, children, parents in (
            ("reduce", tree.reduce, collective.inward, starts, ends),
            ("broadcast", tree.broadcast, collective.outward, ends, starts),
        ):
            if (edges is not None) != wanted:
                need = "needs" if wanted else "has no"
                yield f"trees[{index}]: {collective.name} {need} {phase!r} edges"
            elif edges is not None and (fault := _span(plan, tree.root, edges, children, parents)):
                yield f"trees[{index}]: {phase}: {fault}"


def _span(plan: Plan, root: int, edges: Edges, children: Ints, parents: Ints) -> str | None:
    """Say why the edges are not a spanning tree.

    In one, each rank has a single way to the root, so each input is counted exactly once and
    each rank gets the result exactly once.
    """
    ranks = plan.network.ranks
    if edges.shape != (len(ranks),) or edges.min() < -1 or edges.max() >= len(plan.routes):
        return "it must hold one route, or -1, for each rank"
    if edges[root] >= 0:
        return f"the root {ranks[root]!r} has a parent"
    everyone = np.arange(len(ranks))
    if (foreign := np.flatnonzero((edges >= 0) & (children[edges] != everyone))).size:
        return f"the edge of rank {ranks[foreign[0]]!r} belongs to another rank"
    above = np.where(edges >= 0, parents[edges], everyone)
    for _ in range(len(ranks).bit_length()):
        above = above[above]
    if lost := [ranks[rank] for rank in np.flatnonzero(above != root)]:
        return f"it leaves out {quote_some(lost)}, with no way to or from the root {ranks[root]!r}"
    return None


def _shares(plan: Plan) -> Iterator[str]:
    collective = COLLECTIVES[plan.collective]
    if collective.personal:
        return
    ranks, rate = plan.network.ranks, plan.nominal_rate
    rooted = [0.0] * len(ranks)
    for tree in plan.trees:
        rooted[tree.root] += tree.rate
    if _differs(sum(rooted), rate):
        yield f"the trees' rates add up to {sum(rooted):.9g}, not to the plan's rate of {rate:.9g}"
    elif not (collective.inward and collective.outward):
        for rank, share in enumerate(rooted):
            due = rate / len(ranks) if plan.root is None else rate * (rank == plan.root)
            if _differs(share, due):
                yield f"the trees rooted at {ranks[rank]!r} add up to {share:.9g}, not {due:.9g}"


def _pairs(plan: Plan) -> Iterator[str]:
    collective = COLLECTIVES[plan.collective]
    if not collective.personal:
        return
    ranks = plan.network.ranks
    sent: dict[tuple[int, int], float] = {}
    for path in plan.paths:
        pair = (plan.routes[path.route][0], plan.routes[path.route][-1])
        sent[pair] = sent.get(pair, 0.0) + path.rate
    due = plan.nominal_rate / len(ranks)
    for near in range(len(ranks)) if plan.root is None else [plan.root]:
        for far in range(len(ranks)):
            a, b = (far, near) if collective.inward else (near, far)
            if a != b and _differs(rate := sent.pop((a, b), 0.0), due):
                yield (
                    f"the paths from {ranks[a]!r} to {ranks[b]!r} add up to {rate:.9g}, "
                    f"not {due:.9g}"
                )
    for a, b in sent:
        yield f"in this {collective.name}, {ranks[a]!r} has nothing to send to {ranks[b]!r}"


def _loads(plan: Plan) -> Iterator[str]:
    names, graph = plan.network.names, plan.graph
    loads = arc_loads(plan)
    if math.isinf(plan.rate):
        loads[loads > 0] = math.inf
    for arc in np.flatnonzero(loads > graph.capacity * (1 + TOLERANCE)):
        tail, head = names[graph.nodes[graph.tails[arc]]], names[graph.nodes[graph.heads[arc]]]
        yield (
            f"the link from {tail!r} to {head!r} carries {format_bandwidth(loads[arc])}, "
            f"over its bandwidth of {format_bandwidth(graph.capacity[arc])}"
        )


def _certificate(plan: Plan) -> Iterator[str]:
    names, graph = plan.network.names, plan.graph
    nodes = range(len(names))
    if any(node not in nodes for part in (plan.certificate.cut, *plan.bottleneck) for node in part):
        yield "certificate: it names a node that the network does not have"
        return
    for (tail, head), price in plan.certificate.prices.items():
        if (tail, head) not in plan.network.arcs:
            yield f"certificate: the network has no link from {names[tail]!r} to {names[head]!r}"
        elif not 0 <= price < math.inf:
            yield (
                f"certificate: the price {price} of the link from {names[tail]!r} to "
                f"{names[head]!r} must be finite and not negative"
            )
    if plan.certificate.prices and graph.host_count * graph.size > MAX_PRICED_CELLS:
        yield f"certificate: prices on a network of {graph.size:,} nodes are too many to check"


def _differs(value: float, due: float) -> bool:
    return abs(value - due) > TOLERANCE * due
