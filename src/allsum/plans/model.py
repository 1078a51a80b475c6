"""The `Plan` value, and the document that it is saved as."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allsum.errors import InputError
from allsum.network import Network
from allsum.network.documents import FilePath, write_text
from allsum.network.graph import Graph, Route
from allsum.plans import bounds
from allsum.plans.bounds import Certificate
from allsum.plans.collectives import COLLECTIVES

FORMAT = 1
OPTIMAL_GAP = 1e-6

Edges = NDArray[np.int32]


class InvalidPlanError(InputError):
    """A plan can be read, but fails a check."""


@dataclass(frozen=True, slots=True, eq=False)
class Tree:
    """One slice of the buffer: it is reduced towards `root`, broadcast from it, or both.

    For each rank, `reduce` holds the index in `Plan.routes` of its route to its parent, and
    `broadcast` that of the route from its parent. Both hold -1 at the root.
    """

    rate: float
    root: int
    reduce: Edges | None = None
    broadcast: Edges | None = None


@dataclass(frozen=True, slots=True)
class Path:
    """Some of what one rank sends to another. `route` is an index in `Plan.routes`."""

    rate: float
    route: int


@dataclass(frozen=True, eq=False)
class Plan:
    """How a collective's bytes cross a network, whatever their number or type.

    Rates are buffer bytes per second. Gather, scatter and all-to-all have `paths`; the rest have
    `trees`. With all ranks on one machine `rate` is infinite, and the rates of the trees or paths
    are plain shares of the buffer.
    """

    collective: str
    network: Network = field(repr=False)
    root: int | None
    rate: float
    routes: Sequence[Route] = field(repr=False)
    trees: Sequence[Tree] = field(default=(), repr=False)
    paths: Sequence[Path] = field(default=(), repr=False)
    certificate: Certificate = field(default_factory=Certificate, repr=False)
    algorithm: str = "trees"

    @cached_property
    def graph(self) -> Graph:
        """The network with its machines contracted."""
        return Graph.of(self.network)

    @cached_property
    def cut_bound(self) -> float:
        """The ceiling that the certificate proves for any scheme at all."""
        cut = {self.graph.vertices[node] for node in self.certificate.cut}
        return bounds.cut_bound(self.graph, COLLECTIVES[self.collective], self.root, cut)

    @cached_property
    def tree_bound(self) -> float:
        """The ceiling that the certificate proves for any packing of trees."""
        prices = np.array([self.certificate.prices.get(arc, 0.0) for arc in self.network.arcs])
        priced = bounds.price_bound(self.graph, COLLECTIVES[self.collective], self.root, prices)
        return min(priced, self.cut_bound)

    @property
    def optimal(self) -> bool:
        """Whether the rate is within a millionth of `tree_bound`."""
        return self.rate >= self.tree_bound * (1 - OPTIMAL_GAP)

    @property
    def bottleneck(self) -> tuple[tuple[int, int], ...]:
        """The keys in `network.arcs` of the links that set `tree_bound`."""
        return tuple(arc for arc, price in self.certificate.prices.items() if price > 0)

    @property
    def rates(self) -> list[float]:
        """The rate of each tree or path."""
        return [tree.rate for tree in self.trees] + [path.rate for path in self.paths]

    @property
    def nominal_rate(self) -> float:
        """What to divide the rate of a tree or path by, to get its share of the buffer."""
        return 1.0 if math.isinf(self.rate) else self.rate

    def to_dict(self) -> dict[str, Any]:
        """Return the plan in the format of its file."""
        names = self.network.names
        routes = [[names[node] for node in route] for route in self.routes]
        document: dict[str, Any] = {"format": FORMAT, "collective": self.collective}
        if self.root is not None:
            document["root"] = names[self.root]
        prices = self.certificate.prices.items()
        return document | {
            "algorithm": self.algorithm,
            "rate": finite_or_none(self.rate),
            "network": self.network.to_dict(),
            "certificate": {
                "cut": [names[node] for node in self.certificate.cut],
                "prices": [{"from": names[a], "to": names[b], "price": p} for (a, b), p in prices],
            },
            "trees": [_tree_to_dict(tree, names, routes) for tree in self.trees]
            + [self._path_to_dict(path, routes) for path in self.paths],
        }

    def save(self, path: FilePath) -> None:
        """Write the plan as JSON. If that fails, `InputError` says why and an old file stays."""
        write_text(path, _layout(self.to_dict()) + "\n")

    def _path_to_dict(self, path: Path, routes: list[list[str]]) -> dict[str, Any]:
        route = list(routes[path.route])
        if COLLECTIVES[self.collective].inward:
            return {"rate": path.rate, "root": route[-1], "reduce": [route], "broadcast": []}
        return {"rate": path.rate, "root": route[0], "reduce": [], "broadcast": [route]}


class RouteTable:
    """Numbers routes as they are first seen."""

    def __init__(self) -> None:
        self._numbers: dict[Route, int] = {}

    def add(self, route: Route) -> int:
        """Return the route's index."""
        return self._numbers.setdefault(route, len(self._numbers))

    def routes(self) -> tuple[Route, ...]:
        """Return every route, by index."""
        return tuple(self._numbers)


def finite_or_none(rate: float) -> float | None:
    """JSON has no infinity, so an unbounded rate is null there."""
    return rate if math.isfinite(rate) else None


def _tree_to_dict(tree: Tree, names: Sequence[str], routes: list[list[str]]) -> dict[str, Any]:
    entry: dict[str, Any] = {"rate": tree.rate, "root": names[tree.root]}
    for phase, edges in (("reduce", tree.reduce), ("broadcast", tree.broadcast)):
        used = [] if edges is None else edges[edges >= 0].tolist()
        entry[phase] = [list(routes[edge]) for edge in used]
    return entry


def _layout(value: object, indent: str = "") -> str:
    """Write JSON with a line for each link, price and tree."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{_layout(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        lines = [inner + json.dumps(item, ensure_ascii=False) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)
