"""Independent answers: random networks, a flow LP that builds no trees, and plain enumeration."""

import itertools
import random
from collections import defaultdict

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from allsum.network import Link, Machine, Network


def random_network(seed, max_ranks=6, decades=1.0):
    """A connected network that may have one-way and parallel links, switches and machines."""
    rng = random.Random(seed)
    ranks, switches = rng.randint(2, max_ranks), rng.choice([0, 0, 1, 2, 3])
    machines = []
    if ranks > 3 and rng.random() < 0.3:
        chosen = rng.sample(range(ranks), rng.randint(2, ranks - 1))
        parts = [chosen[:2], chosen[2:]]
        machines = [Machine(f"m{i}", tuple(part)) for i, part in enumerate(parts) if part]
    nodes = rng.sample(range(ranks + switches + len(machines)), ranks + switches + len(machines))
    pairs = list(itertools.pairwise([*nodes, nodes[0]]))
    pairs += [rng.sample(nodes, 2) for _ in range(rng.randint(0, 2 * len(nodes)))]
    duplex = rng.choice([0, 0.5, 1])
    links = [
        Link(a, b, 1e6 * 10 ** rng.uniform(0, decades), duplex=rng.random() < duplex)
        for a, b in pairs
    ]
    return Network(
        tuple(f"r{i}" for i in range(ranks)),
        tuple(links),
        tuple(f"s{i}" for i in range(switches)),
        tuple(machines),
    )


def capacities(network):
    """Bytes per second from host to host, worked out from the links alone."""
    total = defaultdict(float)
    for link in network.links:
        a, b = network.hosts[link.source], network.hosts[link.target]
        if a != b:
            total[a, b] += link.bandwidth
            total[b, a] += link.bandwidth * link.duplex
    return {arc: value for arc, value in total.items() if value}


class Programme:
    """An LP over named non-negative variables that maximises "rate"."""

    def __init__(self, network):
        self.network, self.capacity = network, capacities(network)
        self.homes = network.hosts[: len(network.ranks)]
        self.hosts = sorted(set(self.homes))
        self.rows = defaultdict(lambda: defaultdict(float))  # Each sums to at most its limit.
        self.scale = max(self.capacity.values())
        self.limits = {("arc", arc): value / self.scale for arc, value in self.capacity.items()}

    def flow(self, name, arcs, sources, sinks):
        """Add a flow that gives each sink its variable's worth, taking only what sources offer."""
        for a, b in arcs:
            self.rows[name, a][name, (a, b)] += 1
            self.rows[name, b][name, (a, b)] -= 1
        for sign, ends in ((-1, sources), (1, sinks)):
            for node, variable, share in ends:
                self.rows[name, node][variable] += sign * share

    def carry(self, name, sources, sinks):
        """Add a flow that takes up the links."""
        self.flow(name, self.capacity, sources, sinks)
        for arc in self.capacity:
            self.rows["arc", arc][name, arc] += 1

    def trees(self, phase, roots):
        """By Edmonds' theorem, trees exist if the roots can feed each host over the tree edges."""
        edges = list(itertools.permutations(self.hosts, 2))
        for a in self.hosts:
            sent = [(b, (phase, (a, b)), 1) for b in self.hosts if b != a]
            self.carry((phase, "from", a), [(a, variable, 1) for _, variable, _ in sent], sent)
        for host in self.hosts:
            name, ends = (phase, "with", host), [(host, "rate", 1)]
            self.flow(name, edges, *((roots, ends) if phase == "broadcast" else (ends, roots)))
            for edge in edges:
                self.rows[name, "within", edge].update({(name, edge): 1, (phase, edge): -1})

    def solve(self):
        index = {"rate": 0}
        cells = [
            (value, row, index.setdefault(variable, len(index)))
            for row, terms in enumerate(self.rows.values())
            for variable, value in terms.items()
        ]
        values, rows, columns = zip(*cells, strict=True)
        limits = [self.limits.get(row, 0) for row in self.rows]
        result = linprog(-np.eye(1, len(index))[0], coo_array((values, (rows, columns))), limits)
        assert result.status == 0
        return -result.fun * self.scale


def flow_rate(network, collective, root):
    """The best rate of any packing of trees."""
    lp = Programme(network)
    everyone = [(home, "rate", 1 / len(lp.homes)) for home in lp.homes]
    whole = [(lp.homes[root], "rate", 1)]
    if collective == "all-reduce":
        roots = [(host, ("root", host), 1) for host in lp.hosts]
        lp.rows["total"].update({"rate": -1} | {variable: 1 for _, variable, _ in roots})
        lp.trees("reduce", roots)
        lp.trees("broadcast", roots)
    elif collective == "gather":
        lp.carry("gather", everyone, whole)
    elif collective in ("scatter", "all-to-all"):
        for rank in [root] if collective == "scatter" else range(len(lp.homes)):
            lp.carry(("scatter", rank), [(lp.homes[rank], "rate", 1)], everyone)
    else:
        phase = "reduce" if collective.startswith("reduce") else "broadcast"
        lp.trees(phase, whole if collective == phase else everyone)
    return lp.solve()


def cut_rate(network, collective, root):
    """The cut-set bound, by trying every set of nodes."""
    capacity = capacities(network)
    nodes, count = sorted(set(network.hosts)), len(network.ranks)
    best = np.inf
    for size in range(1, len(nodes)):
        for side in map(set, itertools.combinations(nodes, size)):
            inside = sum(host in side for host in network.hosts[:count])
            has_root = network.hosts[root] in side
            share = {
                "all-reduce": 1,
                "all-gather": inside / count,
                "reduce-scatter": 1 - inside / count,
                "broadcast": has_root,
                "reduce": not has_root,
                "gather": (not has_root) * inside / count,
                "scatter": has_root * (1 - inside / count),
                "all-to-all": inside * (count - inside) / count,
            }[collective]
            if share and 0 < inside < count:
                leaving = sum(c for (a, b), c in capacity.items() if a in side and b not in side)
                best = min(best, leaving / share)
    return best
