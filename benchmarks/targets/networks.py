"""Between emulated machines: regular networks, and TCP that only the CPU limits."""

from pathlib import Path

from allsum.lab.bench import Settings
from allsum.network import format_bandwidth, format_size
from allsum.report.charts import Axis, bar_chart

from .races import KIB, MIB, PEERS, emulated, measure
from .tables import Section, heading, line, speed_up, verdict

_NETWORKS = {
    "mesh": "complete:4@100Mbit/s",
    "ring": "ring:8@100Mbit/s",
    "cube": "hypercube:3@100Mbit/s",
    "rails": "rails:4x2@100Mbit/s",
    "sites": "sites:2x3@400Mbit/s,uplink=100Mbit/s",
    "uneven": Path(__file__).parents[1] / "uneven-cables.json",
}
_LIBRARIES = {"allsum": "allsum", "gloo": "Gloo", "mpi": "Open MPI"}
# The least shares of the tree bound.
_ALL_REDUCE_SHARES = {MIB: 0.75, 16 * MIB: 0.95}
_OTHER_SHARE = 0.85
_OTHERS = ("all-gather", "reduce-scatter", "broadcast", "all-to-all")

_UNSHAPED = "line:2@100Gbit/s"
# By size: the peers whose best is to be beaten, and the least speed-up.
_UNSHAPED_TARGETS = {
    8: (["mpi"], 1),
    KIB: (["mpi"], 1),
    64 * KIB: (["mpi"], 1),
    MIB: (PEERS, None),
    16 * MIB: (PEERS, 1.3),
}


def all_reduce() -> Section:
    """All-reduce on shaped networks that allsum is not told of, as a share of the tree bound"""
    yield heading("Network", "Tree bound", "Size", *_LIBRARIES.values(), "Target")
    settings, largest = Settings(sizes=list(_ALL_REDUCE_SHARES), against=PEERS), []
    for source in _NETWORKS.values():
        for case in measure(emulated(source, hidden=True), settings):
            yield line(
                f"`{source.name if isinstance(source, Path) else source}`",
                format_bandwidth(case.own.tree_bound),
                format_size(case.own.size),
                *case.shares(*_LIBRARIES),
                verdict(case.own.share, _ALL_REDUCE_SHARES[case.own.size]),
            )
        largest.append(case)
    yield bar_chart(
        {title: [case.rows[name].share for case in largest] for name, title in _LIBRARIES.items()},
        list(_NETWORKS),
        Axis("share of the tree bound", write="{:.2f}".format),
        f"All-reduce of {format_size(case.own.size)} on emulated networks, with no network file",
    )


def other_collectives() -> Section:
    """Other collectives of 8 MiB on shaped networks, as a share of the tree bound"""
    yield heading("Network", "Collective", "Size", "Tree bound", *_LIBRARIES.values(), "Target")
    for source in (_NETWORKS["mesh"], _NETWORKS["ring"]):
        for case in measure(emulated(source), Settings(_OTHERS, [8 * MIB], PEERS, 3, seconds=1)):
            yield line(
                f"`{source}`",
                case.own.collective,
                format_size(case.own.size),
                format_bandwidth(case.own.tree_bound),
                *case.shares(*_LIBRARIES),
                verdict(case.own.share, _OTHER_SHARE),
            )


def unshaped() -> Section:
    """All-reduce over unshaped TCP between 2 machines, with no network file"""
    yield heading("Size", *_LIBRARIES.values(), "Against", "Speed-up", "Target")
    settings = Settings(sizes=list(_UNSHAPED_TARGETS), against=PEERS, rounds=15)
    for case in measure(emulated(_UNSHAPED, hidden=True), settings):
        peers, least = _UNSHAPED_TARGETS[case.own.size]
        yield line(
            format_size(case.own.size),
            *case.times(*_LIBRARIES),
            _LIBRARIES[min(peers, key=case.seconds)],
            *speed_up(case.own.time, case.seconds(*peers), least),
        )
