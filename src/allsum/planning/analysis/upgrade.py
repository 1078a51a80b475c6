"""What to upgrade: the links that limit the rate, and what doubling each would gain.

A certificate's prices cap every gain: doubling a link raises the bound by the link's share of
sum(price x bandwidth), and no further. The true gain takes a new plan, since another bottleneck may
come first. Each new plan's certificate caps the other links' gains too, which often settles them.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from allsum.network import Network
from allsum.network.units import MAX_BANDWIDTH
from allsum.planning.packing.tree_packing import best_rate
from allsum.plans import Plan
from allsum.plans.traffic import arc_loads

# One replan counts as hosts times arcs.
REPLAN_WORK = 2**15
MOST_REPLANS = 48
NO_GAIN = 1e-5

Arc = tuple[int, int]


@dataclass(frozen=True, slots=True)
class LinkBundle:
    """All the cables between two nodes. Where each is one-way, each direction is a connection."""

    source: int
    target: int
    duplex: bool

    @classmethod
    def of(cls, network: Network, arc: Arc) -> "LinkBundle":
        """Return the connection that a key of `network.arcs` belongs to."""
        duplex = any(link.duplex for link in network.arcs[arc])
        source, target = sorted(arc) if duplex else arc
        return cls(source, target, duplex)

    @property
    def arcs(self) -> tuple[Arc, ...]:
        """Its keys in `network.arcs`."""
        return ((self.source, self.target), (self.target, self.source))[: 1 + self.duplex]

    def bandwidth(self, network: Network) -> float:
        """Return the bytes per second from source to target."""
        return sum(link.bandwidth for link in network.arcs[self.source, self.target])

    def label(self, network: Network) -> str:
        """Return "a <-> b" or "a -> b", which `--without` accepts."""
        arrow = "<->" if self.duplex else "->"
        return f"{network.names[self.source]} {arrow} {network.names[self.target]}"


@dataclass(frozen=True, slots=True)
class Upgrade:
    """Doubling `links` raises the best rate by a share between `least` and `most`."""

    links: tuple[LinkBundle, ...]
    least: float
    most: float

    @property
    def gain(self) -> float | None:
        """The share gained, if it is known."""
        if self.most - self.least > NO_GAIN:
            return None
        return self.least if self.most > NO_GAIN else 0.0


@dataclass(frozen=True, slots=True)
class Advice:
    """An upgrade for each limiting link, the best first. If none gains, `together` does."""

    upgrades: tuple[Upgrade, ...] = ()
    together: Upgrade | None = None

    @property
    def no_single_link_helps(self) -> bool:
        """Whether that is proven."""
        return bool(self.upgrades) and all(upgrade.gain == 0 for upgrade in self.upgrades)


def advise(plan: Plan, replans: int | None = None) -> Advice:
    """Find what doubling each limiting link gains for the best packing of trees.

    At most `replans` upgrades are planned. The default is fewer the larger the network, and none
    from about fifty machines on; a gain that is left open keeps its bounds.
    """
    if plan.graph.host_count == 1:
        return Advice()
    if replans is None:
        replans = min(MOST_REPLANS, REPLAN_WORK // (plan.graph.host_count * len(plan.network.arcs)))
        replans *= replans >= 4
    search = _UpgradeSearch(plan, replans)
    advice = Advice(tuple(sorted(search.singles(), key=_by_gain)))
    return replace(advice, together=search.together()) if advice.no_single_link_helps else advice


def limiting_links(plan: Plan) -> dict[LinkBundle, float]:
    """Return the links that set the tree bound, each with its share of sum(price x bandwidth)."""
    network, prices = plan.network, plan.certificate.prices
    if plan.tree_bound == plan.cut_bound:
        inside = {network.hosts[node] for node in plan.certificate.cut}
        prices = {(a, b): 1.0 for a, b in network.arcs if a in inside and b not in inside}
    values: dict[LinkBundle, float] = {}
    for arc, price in prices.items():
        if price > 0:
            link, bandwidth = (
                LinkBundle.of(network, arc),
                sum(x.bandwidth for x in network.arcs[arc]),
            )
            values[link] = values.get(link, 0.0) + price * bandwidth
    total = sum(values.values())
    return {link: value / total for link, value in values.items()}


def doubled(network: Network, links: Collection[LinkBundle]) -> Network:
    """Return the network with twice the bandwidth on these links."""
    arcs, hosts = {arc for link in links for arc in link.arcs}, network.hosts
    cables = (
        replace(cable, bandwidth=min(2 * cable.bandwidth, MAX_BANDWIDTH))
        if (hosts[cable.source], hosts[cable.target]) in arcs
        else cable
        for cable in network.links
    )
    return replace(network, links=tuple(cables))


def _by_gain(upgrade: Upgrade) -> tuple[float, float]:
    return -round(upgrade.least, 5), -round(upgrade.most, 5)


class _UpgradeSearch:
    """Replans while the allowance lasts, and keeps every certificate as an upper bound."""

    def __init__(self, plan: Plan, replans: int) -> None:
        self._plan, self._left = plan, replans
        # Each holds what every link, as it is now, adds to one bound.
        self._bounds: list[tuple[float, Mapping[LinkBundle, float]]] = []
        self._learn(plan, ())
        if not plan.optimal and replans:
            self._left += 1
            self._plan = max(plan, self._replan(()), key=lambda candidate: candidate.rate)
        self._bound = min(bound for bound, _ in self._bounds)

    def singles(self) -> Iterator[Upgrade]:
        parts, rates = self._bounds[0][1], {}
        links = sorted(parts, key=lambda link: -float(f"{parts[link]:.6g}"))
        for link in links:
            if self._left and self._upgrade((link,), 0.0).gain is None:
                rates[link] = self._replan((link,)).rate
        return (self._upgrade((link,), rates.get(link, 0.0)) for link in links)

    def together(self) -> Upgrade:
        """Take a link from each bottleneck in turn; failing that, all that the plan fills."""
        chosen: tuple[LinkBundle, ...] = ()
        while self._left > 1:
            _, parts = min(self._bounds, key=lambda pair: _raised(pair[0], pair[1], chosen))
            fresh = [link for link in parts if link not in chosen]
            if not fresh:
                break
            # A link at fresh nodes is likelier to lie in other bottlenecks too.
            ends = {end for link in chosen for end in (link.source, link.target)}
            chosen += (min(fresh, key=lambda x: (len(ends & {x.source, x.target}), -parts[x])),)
            if self._upgrade(chosen, 0.0).gain is None:
                upgrade = self._upgrade(chosen, self._replan(chosen).rate)
                if upgrade.least > NO_GAIN:
                    return upgrade
        return self._all_that_are_full()

    def _all_that_are_full(self) -> Upgrade:
        plan, network = self._plan, self._plan.network
        # A replan has no trees to show which links are full, so then all count.
        use = arc_loads(plan) / plan.graph.capacity
        full = [arc for arc, u in zip(network.arcs, use, strict=True) if u > 0.999 or not use.any()]
        links = tuple(dict.fromkeys(LinkBundle.of(network, arc) for arc in full))
        # The same trees can go faster until another link is full.
        rate = plan.rate / float(use[use <= 0.999].max(initial=0.5))
        if self._left and self._upgrade(links, rate).gain is None:
            rate = max(rate, self._replan(links).rate)
        return self._upgrade(links, rate)

    def _upgrade(self, links: tuple[LinkBundle, ...], rate: float) -> Upgrade:
        limit = min(_raised(*each, links) for each in self._bounds)
        least = max(0.0, rate / self._bound - 1)
        return Upgrade(links, least, max(least, min(1.0, limit / self._plan.rate - 1)))

    def _replan(self, links: Collection[LinkBundle]) -> Plan:
        self._left -= 1
        plan = self._plan
        better = best_rate(doubled(plan.network, links), plan.collective, root=plan.root or 0)
        self._learn(better, links)
        return better

    def _learn(self, plan: Plan, raised: Collection[LinkBundle]) -> None:
        parts = {
            link: plan.tree_bound * share / (2 if link in raised else 1)
            for link, share in limiting_links(plan).items()
        }
        self._bounds.append((sum(parts.values()) if parts else plan.tree_bound, parts))


def _raised(
    bound: float, parts: Mapping[LinkBundle, float], links: Collection[LinkBundle]
) -> float:
    return bound + sum(parts.get(link, 0.0) for link in links)
