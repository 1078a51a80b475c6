"""What is said about a plan, for the terminal, for JSON and for the page alike."""

import math
from dataclasses import dataclass
from typing import Any

from allsum.network import Network, format_bandwidth, format_duration, format_size
from allsum.network.units import counted
from allsum.planning import ring_rate
from allsum.planning.analysis.upgrade import Advice, LinkBundle, Upgrade, advise
from allsum.plans import COLLECTIVES, Plan, Verdict, depth
from allsum.plans.model import OPTIMAL_GAP, finite_or_none
from allsum.plans.simulator import simulate

LINKS_SHOWN = 6


@dataclass(frozen=True, slots=True)
class Outage:
    """The links that were left out, and the plan for the same request with them."""

    links: tuple[str, ...]
    intact: Plan


@dataclass(frozen=True)
class Summary:
    """A plan, and what else was asked about it."""

    plan: Plan
    advice: Advice
    ring_rate: float | None
    size_bytes: int | None
    outage: Outage | None

    @classmethod
    def of(
        cls,
        plan: Plan,
        size_bytes: int | None = None,
        outage: Outage | None = None,
        replans: int | None = None,
    ) -> "Summary":
        """Compare with the best ring, and find the upgrades with at most `replans` new plans."""
        ring = None
        if plan.algorithm != "ring" and not COLLECTIVES[plan.collective].personal:
            ring = ring_rate(plan.network, plan.collective, plan.root or 0)
        advice = advise(plan, replans if plan.algorithm == "trees" else 0)
        return cls(plan, advice, ring, size_bytes, outage)

    @property
    def title(self) -> str:
        """What was planned."""
        failed = f", without {' and '.join(self.outage.links)}" if self.outage else ""
        return title_of(self.plan) + failed

    @property
    def loss(self) -> float:
        """The share of the rate that the outage costs."""
        rate, intact = self.plan.rate, self.outage.intact.rate if self.outage else 0.0
        return 0.0 if rate >= intact * (1 - OPTIMAL_GAP) else 1 - rate / intact

    @property
    def has_gains(self) -> bool:
        """The gains are those of the best packing, and say nothing about another algorithm."""
        return self.plan.algorithm == "trees"

    def facts(self) -> list[tuple[str, str, str]]:
        """Return each figure as its label, its value and a note."""
        plan = self.plan
        rows = [
            ("rate", format_bandwidth(plan.rate), describe_gap(plan)),
            ("tree bound", format_bandwidth(plan.tree_bound), "no packing of trees is faster"),
            ("cut bound", format_bandwidth(plan.cut_bound), "no scheme at all is faster"),
        ]
        if self.outage:
            cost = f"the failure costs {percent(self.loss) if self.loss else 'nothing'}"
            if self.has_gains and not (plan.optimal and self.outage.intact.optimal):
                cost += ", as far as these two plans show"
            rows.insert(1, ("intact", format_bandwidth(self.outage.intact.rate), cost))
        if self.ring_rate is not None and math.isfinite(plan.rate):
            gain = f"this plan is {plan.rate / self.ring_rate:.2f}x as fast"
            rows.append(("best ring", format_bandwidth(self.ring_rate), gain))
        parts = counted(len(plan.trees), "tree") if plan.trees else counted(len(plan.paths), "path")
        rows.append(("plan", parts, f"at most {counted(depth(plan), 'hop')} from input to result"))
        if self.size_bytes is not None:
            seconds = format_duration(simulate(plan, self.size_bytes))
            rows.append(("time", seconds, f"simulated, for {format_size(self.size_bytes)}"))
        return rows

    def link_rows(self, most: int) -> list[tuple[str, str, str]]:
        """Return the first limiting links, each as its name, bandwidth and gain."""
        network = self.plan.network
        return [
            (
                upgrade.links[0].label(network),
                format_bandwidth(upgrade.links[0].bandwidth(network)),
                _describe_gain(upgrade) if self.has_gains else "",
            )
            for upgrade in self.advice.upgrades[:most]
        ]

    def remarks(self) -> list[str]:
        """Return what else there is to say about upgrades, in sentences."""
        together, network = self.advice.together, self.plan.network
        if not self.has_gains:
            return []
        if together is None:
            is_open = any(upgrade.gain is None for upgrade in self.advice.upgrades)
            return ["Some gains are only bounded; --upgrades N settles N links."] * is_open
        if sum(len(link.arcs) for link in together.links) == len(network.arcs):
            links = "all links"
        else:
            labels = [link.label(network) for link in together.links]
            links = ", ".join(labels[:LINKS_SHOWN])
            links += f" and {len(labels) - LINKS_SHOWN:,} more" * (len(labels) > LINKS_SHOWN)
        return [
            "No single link helps.",
            f"Doubling {links} together gains {_describe_gain(together)}.",
        ]

    def to_text(self) -> str:
        """Return the report for a terminal."""
        if math.isinf(self.plan.rate):
            return f"{self.title}\n  No link limits the rate: all ranks are on one machine."
        upgrades = self.advice.upgrades
        shown = len(upgrades) if len(upgrades) <= LINKS_SHOWN + 1 else LINKS_SHOWN
        every = sum(len(u.links[0].arcs) for u in upgrades) == len(self.plan.network.arcs)
        heading = "limiting links" if self.has_gains else "links that set the tree bound"
        heading += " (all of them)" * every + ", and the gain from doubling each" * self.has_gains
        lines = [self.title, *_columns(self.facts()), heading, *_columns(self.link_rows(shown))]
        if shown < len(upgrades):
            lines.append(f"  and {len(upgrades) - shown:,} more (--json lists them)")
        return "\n".join([*lines, *(f"  {remark}" for remark in self.remarks())])

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON can hold it, in bytes per second and seconds."""
        plan, network, together = self.plan, self.plan.network, self.advice.together
        names, arcs = network.names, network.arcs
        summary: dict[str, Any] = {
            "collective": plan.collective,
            "algorithm": plan.algorithm,
            "ranks": len(network.ranks),
            "root": None if plan.root is None else names[plan.root],
            "rate": finite_or_none(plan.rate),
            "tree_bound": finite_or_none(plan.tree_bound),
            "cut_bound": finite_or_none(plan.cut_bound),
            "optimal": plan.optimal,
            "ring_rate": None if self.ring_rate is None else finite_or_none(self.ring_rate),
            "trees": len(plan.trees) + len(plan.paths),
            "depth": depth(plan),
            "assumptions": list(network.assumptions),
            "bottleneck": [
                {
                    "from": names[a],
                    "to": names[b],
                    "bandwidth": sum(x.bandwidth for x in arcs[a, b]),
                }
                for a, b in plan.bottleneck
            ],
        }
        if self.has_gains:
            summary["upgrades"] = [
                _link_to_dict(network, upgrade.links[0]) | _gain_to_dict(upgrade)
                for upgrade in self.advice.upgrades
            ]
            summary["upgrade_together"] = together and {
                "links": [_link_to_dict(network, link) for link in together.links],
                **_gain_to_dict(together),
            }
        if self.outage:
            intact = finite_or_none(self.outage.intact.rate)
            summary |= {
                "without": list(self.outage.links),
                "intact_rate": intact,
                "loss": self.loss,
            }
        if self.size_bytes is not None:
            summary |= {"size": self.size_bytes, "time": simulate(plan, self.size_bytes)}
        return summary


def title_of(plan: Plan) -> str:
    """Write "all-reduce on 8 ranks"."""
    ranks = plan.network.ranks
    root = "" if plan.root is None else f", root {ranks[plan.root]}"
    return f"{plan.collective} on {counted(len(ranks), 'rank')}{root}"


def describe_gap(plan: Plan | Verdict) -> str:
    """Say how near a valid plan is to the best possible."""
    assert plan.rate is not None and plan.tree_bound is not None and plan.cut_bound is not None
    if math.isinf(plan.rate):
        return "all ranks are on one machine"
    if plan.rate >= plan.cut_bound * (1 - OPTIMAL_GAP):
        return "optimal among all schemes"
    if plan.optimal:
        return "optimal among packings of trees"
    if math.isinf(plan.tree_bound):
        return "the certificate proves no bound"
    return f"{percent(1 - plan.rate / plan.tree_bound)} below the tree bound"


def percent(share: float) -> str:
    """Write a share with three digits."""
    return f"{100 * share:.3g}%"


def _describe_gain(upgrade: Upgrade) -> str:
    if upgrade.gain is not None:
        return percent(upgrade.gain) if upgrade.gain else "nothing"
    least, most = percent(upgrade.least), percent(upgrade.most)
    if least == most:
        return most
    return f"{least} to {most}" if upgrade.least else f"at most {most}"


def _columns(rows: list[tuple[str, str, str]]) -> list[str]:
    first, second = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return [f"  {a:<{first}}  {b:<{second}}  {c}".rstrip() for a, b, c in rows]


def _link_to_dict(network: Network, link: LinkBundle) -> dict[str, Any]:
    ends = {"from": network.names[link.source], "to": network.names[link.target]}
    return ends | {"duplex": link.duplex, "bandwidth": link.bandwidth(network)}


def _gain_to_dict(upgrade: Upgrade) -> dict[str, float | None]:
    return {"gain": upgrade.gain, "gain_at_least": upgrade.least, "gain_at_most": upgrade.most}
