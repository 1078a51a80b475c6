"""Between emulated machines: networks that are hard to find out, or to fill."""

import random

from allsum.lab.bench import Settings
from allsum.network import format_bandwidth, format_size

from .races import MIB, emulated, measure
from .tables import Section, heading, line, verdict


def _network_of(size: int, links: list[tuple]) -> dict:
    """Links are (end, end, Mbit/s), where a number is a rank and a word is a switch."""
    switches = sorted({end for link in links for end in link[:2] if isinstance(end, str)})
    entries = [{"between": [a, b], "bandwidth": f"{rate} Mbit/s"} for a, b, rate in links]
    return {"ranks": list(range(size)), "switches": switches, "links": entries}


def _mixture(seed: int) -> dict:
    """A switch with uneven ports, perhaps a second for some machines, and a few cables."""
    rng = random.Random(seed)
    size = rng.randint(4, 7)
    links = [(rank, "s", rng.choice([25, 50, 100])) for rank in range(size)]
    if rng.random() < 0.5:
        links += [(rank, "t", 100) for rank in rng.sample(range(size), 3)]
    links += [(*rng.sample(range(size), 2), rng.randrange(30, 200)) for _ in range(size - 2)]
    return _network_of(size, links)


_INTERLEAVED = [(rank, f"site{rank % 2}", 200) for rank in range(6)] + [("site0", "site1", 20)]
_CABLES = [(rank, "s", 25) for rank in range(6)] + [(r, r + 1, 200) for r in (0, 1, 3, 4)]
_FAR = "sites:2x3@400Mbit/s,uplink=200Mbit/s,uplink-latency="

_GLOO = ["gloo"]
# Title, network, who forwards IP, MiB, the peers, and the least share of the tree bound.
# Where nobody forwards, Gloo has only the management network.
_RUNS = [
    ("ring of 8, no forwarding", "ring:8@100Mbit/s", "none", 16, [], 0.85),
    ("two sites of 3, interleaved", _network_of(6, _INTERLEAVED), "routed", 4, _GLOO, 0.85),
    ("slow switch, fast cables", _network_of(6, _CABLES), "routed", 8, _GLOO, 0.8),
    *((f"random mixture {seed}", _mixture(seed), "routed", 8, _GLOO, 0.9) for seed in range(1, 5)),
    ("two sites, 50 ms round trip", _FAR + "25ms", "routed", 64, [], 0.8),
    ("two sites, 50 ms each way", _FAR + "50ms", "routed", 64, [], 0.8),
    ("one plain switch", "star:8@100Mbit/s", "routed", 8, _GLOO, 0.95),
]


def all_reduce() -> Section:
    """All-reduce on more networks that allsum is not told of, as a share of the tree bound"""
    yield heading("Network", "Size", "Tree bound", "allsum", "Gloo", "Target")
    for title, source, forward, mebibytes, peers, least in _RUNS:
        settings = Settings(sizes=[mebibytes * MIB], against=peers, rounds=3, seconds=2.5)
        (case,) = measure(emulated(source, hidden=True, forward=forward), settings)
        yield line(
            title,
            format_size(case.own.size),
            format_bandwidth(case.own.tree_bound),
            *case.shares("allsum", "gloo"),
            verdict(case.own.share, least),
        )
