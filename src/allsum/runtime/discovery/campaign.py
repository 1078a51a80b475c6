"""Measures all segments, or checks that what was measured before still holds."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from allsum.runtime.discovery.rounding import round_off
from allsum.runtime.discovery.rounds import Experiment, Flow, matchings, port_pairs, together
from allsum.runtime.discovery.segments import Node, Reach, find_segments, find_sites
from allsum.runtime.discovery.survey import LONG_TRIP_S, survey

_MAX_SHIFTS = 8
# Segments that do less than this together, of what they do alone, ride on something in common.
_APART = 0.75
# What was measured before is believed within this factor.
_SLACK = 1.25


def measure_all(reach: Reach, hurry: Callable[[], bool]) -> Experiment[list[Node]]:
    """Return a tree for each segment. Those that share something have a fixed part of it each."""
    segments = find_segments(reach)
    shifts = _shifts(segments, reach)
    shares = yield from _shares([_opening(ports, reach) for ports in segments], shifts)
    batches = [[index for index, share in enumerate(shares) if share == 1]]
    for turn, shift in enumerate(shifts):
        batches += [[]] if turn else []
        batches[-1] += [index for index in shift if shares[index] < 1]
    roots: dict[int, Node] = {}
    for batch in batches:
        found = yield from together([survey(segments[index], reach, hurry) for index in batch])
        roots.update(zip(batch, found, strict=True))
    for index, root in roots.items():
        for node in root.walk():
            node.up *= shares[index]
            node.down *= shares[index]
    trees = [roots[index] for index in range(len(segments))]
    round_off(trees)
    return trees


def _shifts(segments: Sequence[Sequence[int]], reach: Reach) -> list[list[int]]:
    """Split the segments into a few sets, in each of which hardly two touch the same machine."""
    shifts: list[list[int]] = [[] for _ in range(_MAX_SHIFTS)]
    busy: list[set[int]] = [set() for _ in shifts]
    for index, ports in enumerate(segments):
        machines = {reach.machine_of[port] for port in ports}
        turn = min(range(_MAX_SHIFTS), key=lambda turn: len(machines & busy[turn]))
        shifts[turn].append(index)
        busy[turn] |= machines
    return [shift for shift in shifts if shift]


def _opening(ports: Sequence[int], reach: Reach) -> list[Flow]:
    sites = [[Node(port) for port in site] for site in find_sites(reach, ports)]
    pairs = [pair for site in sites for first in matchings(site, reach)[:1] for pair in first]
    return [Flow(a.ports[0], b.ports[0]) for a, b in pairs]


def _shares(openings: list[list[Flow]], shifts: list[list[int]]) -> Experiment[list[float]]:
    """Return what each segment does beside the others, as a share of what it does alone."""
    if len(shifts) == 1:
        return [1.0] * len(openings)
    alone = [0.0] * len(openings)
    for shift in shifts:
        totals = yield from together([_total(openings[index]) for index in shift])
        for index, total in zip(shift, totals, strict=True):
            alone[index] = max(total, 1.0)
    tries: list[list[float]] = []
    while len(tries) < 3:
        totals = yield from together([_total(flows) for flows in openings])
        tries.append([total / best for total, best in zip(totals, alone, strict=True)])
        best_shares = [max(each) for each in zip(*tries, strict=True)]
        if min(best_shares) >= _APART:
            return [1.0] * len(openings)
    # Rivals take turns to win, so the mean is what each can count on.
    means = [sum(each) / len(tries) for each in zip(*tries, strict=True)]
    return [1.0 if mean >= _APART else max(mean, 0.01) for mean in means]


def _total(flows: list[Flow]) -> Experiment[float]:
    return sum((yield flows))


def still_hold(trees: Sequence[Node], reach: Reach) -> Experiment[bool]:
    """Load every link again, briefly. Long paths would take too long, and are believed."""
    return all((yield from together([_still_holds(root, reach) for root in trees])))


def _still_holds(root: Node, reach: Reach) -> Experiment[bool]:
    among_ports: list[list[Flow]] = [[], []]
    among_racks: list[list[Flow]] = [[]]
    for switch in root.walk():
        rounds = among_racks if any(child.children for child in switch.children) else among_ports
        for flows, pairs in zip(rounds, matchings(switch.children, reach), strict=False):
            flows += [
                Flow(*ports, max(a.streams, b.streams))
                for a, b in pairs
                for ports in port_pairs(a, b, reach)
                if (reach.trip(*ports) or 0.0) <= LONG_TRIP_S
            ]
    for flows in filter(None, among_ports + among_racks):
        # A second try, since a moment's noise should not cost a whole measurement.
        odd = _unexplained(root, flows, (yield flows))
        if odd and odd & _unexplained(root, flows, (yield flows)):
            return False
    return True


def _unexplained(root: Node, flows: Sequence[Flow], rates: Sequence[float]) -> set[Flow]:
    """Return the flows that crossed no full link, or one that carried more than it can."""
    above: dict[int, set[Node]] = defaultdict(set)
    for node in root.walk():
        for port in node.ports:
            above[port].add(node)
    crossed = [
        [(node, node.up) for node in above[flow.source] - above[flow.target]]
        + [(node, -node.down) for node in above[flow.target] - above[flow.source]]
        for flow in flows
    ]
    fill: dict[tuple[Node, float], float] = defaultdict(float)
    for links, rate in zip(crossed, rates, strict=True):
        for link in links:
            fill[link] += rate / abs(link[1])
    return {
        flow
        for flow, links in zip(flows, crossed, strict=True)
        if not 1 / _SLACK <= max(fill[link] for link in links) <= _SLACK
    }
