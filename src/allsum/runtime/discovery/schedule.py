"""Measures all segments, or checks that what was measured before still holds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

from allsum.network.components import components
from allsum.runtime.discovery.inference import LONG_TRIP_S, survey
from allsum.runtime.discovery.rounding import round_off
from allsum.runtime.discovery.rounds import ROUGH, Experiment, Flow, matchings, port_pairs, together
from allsum.runtime.discovery.segments import Node, Reach, find_segments, find_sites

_MAX_SHIFTS = 8
# Segments that do less than this together, of what they do alone, ride on something in common.
_APART = 0.75
_TRIFLE = 0.02
# What was measured before is believed within this factor.
_SLACK = 1.25
_RECHECKS = 2


def measure_all(reach: Reach, hurry: Callable[[], bool]) -> Experiment[list[Node]]:
    """Return a tree for each segment. Those that share something have a fixed part of it each."""
    segments = find_segments(reach)
    shares, shifts = [1.0] * len(segments), _shifts(segments, reach)
    if len(shifts) > 1:
        alone = yield from _alone(segments, shifts, reach)
        kept = _worth_keeping(segments, alone, reach)
        segments = [segments[index] for index in kept]
        shifts = _shifts(segments, reach)
        shares = yield from _shares(segments, [alone[index] for index in kept], reach)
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


def _opening(ports: Sequence[int], reach: Reach) -> Experiment[list[float]]:
    """Load a segment's ports in pairs, by short paths if there are any."""
    sites = [[Node(port) for port in site] for site in find_sites(reach, ports)]
    pairs = [pair for site in sites for first in matchings(site, reach)[:1] for pair in first]
    return (yield [Flow(a.ports[0], b.ports[0], packets=ROUGH) for a, b in pairs])


def _alone(
    segments: Sequence[Sequence[int]], shifts: list[list[int]], reach: Reach
) -> Experiment[list[list[float]]]:
    rates: dict[int, list[float]] = {}
    for shift in shifts:
        found = yield from together([_opening(segments[index], reach) for index in shift])
        rates.update(zip(shift, found, strict=True))
    return [rates[index] for index in range(len(segments))]


def _worth_keeping(
    segments: Sequence[Sequence[int]], rates: list[list[float]], reach: Reach
) -> list[int]:
    """Leave out a segment, such as a management network, that far faster ones make needless."""
    machines = [[reach.machine_of[port] for port in ports] for ports in segments]
    kept = []
    for index, own in enumerate(rates):
        # What a fast segment is sure to do is its slowest flow; what this one may, its fastest.
        fast = [
            each
            for each, theirs in zip(machines, rates, strict=True)
            if max(own) < _TRIFLE * min(theirs)
        ]
        groups = components(reach.machine_of, [pair for each in fast for pair in pairwise(each)])
        if not any(set(machines[index]) <= set(group) for group in groups):
            kept.append(index)
    return kept


def _shares(
    segments: Sequence[Sequence[int]], alone: list[list[float]], reach: Reach
) -> Experiment[list[float]]:
    """Return what each segment does beside the others, as a share of what it does alone."""
    machines = [{reach.machine_of[port] for port in ports} for ports in segments]
    slowed: dict[int, list[float]] = {index: [] for index in range(len(segments))}
    for _ in range(1 + _RECHECKS):
        # Only the neighbours of a slowed segment can be its rivals.
        suspects = {machine for index in slowed for machine in machines[index]}
        loaded = [index for index, own in enumerate(machines) if own & suspects]
        joint = yield from together([_opening(segments[index], reach) for index in loaded])
        for index, rates in zip(loaded, joint, strict=True):
            share = sum(rates) / max(sum(alone[index]), 1.0)
            if share >= _APART:
                slowed.pop(index, None)
            elif index in slowed:
                slowed[index].append(share)
    means = {index: max(sum(shares) / len(shares), 0.01) for index, shares in slowed.items()}
    return [means.get(index, 1.0) for index in range(len(segments))]


def still_hold(trees: Sequence[Node], reach: Reach) -> Experiment[bool]:
    """Load every link again, briefly. Long paths would take too long, and are believed."""
    return all((yield from together([_still_holds(root, reach) for root in trees])))


def _still_holds(root: Node, reach: Reach) -> Experiment[bool]:
    rounds: dict[tuple[bool, int], list[Flow]] = defaultdict(list)
    for switch in root.walk():
        of_racks = any(child.children for child in switch.children)
        # Among an odd number, one sits each matching out.
        needed = 1 + len(switch.children) % 2
        for turn, pairs in enumerate(matchings(switch.children, reach)[:needed]):
            for a, b in pairs[: len(pairs) // 2]:  # One way only, which is steadier.
                bundle = port_pairs(a, b, reach)
                rounds[of_racks, turn] += [
                    Flow(*ports, max(a.streams, b.streams), ROUGH // len(bundle) + 1)
                    for ports in bundle
                    if (reach.trip(*ports) or 0.0) <= LONG_TRIP_S
                ]
    for flows in filter(None, rounds.values()):
        odd = _unexplained(root, flows, (yield flows))
        # Further and longer tries, since a moment's noise should not cost a whole measurement.
        longer = [flow._replace(packets=3 * flow.packets) for flow in flows]
        for _ in range(_RECHECKS):
            if odd:
                odd &= _unexplained(root, longer, (yield longer))
        if odd:
            return False
    return True


def _unexplained(root: Node, flows: Sequence[Flow], rates: Sequence[float]) -> set[int]:
    """Return the places of the flows that crossed no full link, or an overfull one."""
    above: dict[int, set[Node]] = defaultdict(set)
    for node in root.walk():
        for port in node.ports:
            above[port].add(node)
    # A link is named by the node below it, and whether it is crossed upwards.
    crossed = [
        [(node, node in sender) for node in sender ^ receiver]
        for flow in flows
        for sender, receiver in [(above[flow.source], above[flow.target])]
    ]
    fill: dict[tuple[Node, bool], float] = defaultdict(float)
    for links, rate in zip(crossed, rates, strict=True):
        for node, upwards in links:
            fill[node, upwards] += rate / (node.up if upwards else node.down)
    return {
        index
        for index, links in enumerate(crossed)
        if not 1 / _SLACK <= max(fill[link] for link in links) <= _SLACK
    }
