"""Slurm's `topology.conf`, of switches or of blocks, and what `scontrol show topology` prints."""

import re
from collections.abc import Iterator

from allsum.errors import InputError
from allsum.network import hostlist
from allsum.network.builder import NetworkBuilder
from allsum.network.documents import place, show, suggest
from allsum.network.formats.text import numbered_lines
from allsum.network.units import counted, format_bandwidth

_DEFINES = r"\b(?:switch|block)name[ \t]*+="
# Slurm's other topologies, with what to do about each.
_UNREAD = {
    r"^[ \t]*+ringname[ \t]*+=": "Slurm's rings are not read; give a shape such as ring:8",
    r"^[ \t]*+-[ \t]++topology[ \t]*+:": (
        "Slurm's topology.yaml is not read; give the output of `scontrol show topology`"
    ),
}
_KEYS = (
    *("SwitchName", "Switches", "Nodes", "LinkSpeed", "Level"),
    *("BlockName", "BlockSizes", "BlockSize", "BlockIndex", "AggregatedBlock"),
)
_KNOWN = {key.lower() for key in _KEYS}


def recognises(text: str) -> bool:
    """Look for a switch or a block. Also accept Slurm's other files, to refuse them by name."""
    return any(re.search(each, text, re.IGNORECASE | re.MULTILINE) for each in (_DEFINES, *_UNREAD))


def read(text: str, builder: NetworkBuilder) -> None:
    """Link each switch to its children, and blocks to one switch above them."""
    for pattern, advice in _UNREAD.items():
        if re.search(pattern, text, re.IGNORECASE | re.MULTILINE):
            raise InputError(advice)
    entries = _definitions(text)
    bandwidth = builder.options.bandwidth
    if bandwidth is None:
        raise InputError(
            "topology.conf gives no bandwidth; give that of a host, as in `bandwidth='100Gbit/s'`, "
            "and that between switches with `uplink`"
        )
    builder.assume(f"a host's link carries {format_bandwidth(bandwidth)}, from `bandwidth`")
    switches = {name: builder.switch(name) for name in entries}
    hosts: dict[str, int] = {}
    for name, (line, entry) in entries.items():
        with place(f"line {line}"):
            # scontrol lists, with a switch's level, every node that lies anywhere below it.
            nodes = "" if entry.get("level", "0") != "0" else entry.get("nodes", "")
            for host in dict.fromkeys(hostlist.expand(nodes)):
                if host in hosts:
                    builder.assume("a host under several switches has a link to each")
                else:
                    hosts[host] = builder.rank(host)
                builder.link(hosts[host], switches[name], bandwidth)
            for child in dict.fromkeys(hostlist.expand(entry.get("switches", ""))):
                if child not in switches:
                    raise InputError(f"no switch is named {show(child)}{suggest(child, switches)}")
                builder.link(switches[child], switches[name], _uplink(builder, bandwidth))
        if "linkspeed" in entry:
            builder.assume("LinkSpeed is ignored: it has no unit, and Slurm does not use it")
    blocks = [name for name, (_, e) in entries.items() if "blockname" in e and e.get("nodes")]
    if len(blocks) > 1:
        builder.assume(
            f"the {counted(len(blocks), 'block')} have no parent, so one switch joins them"
        )
        root = builder.switch("root")
        for name in blocks:
            builder.link(switches[name], root, _uplink(builder, bandwidth))


def _uplink(builder: NetworkBuilder, bandwidth: float) -> float:
    if builder.options.uplink is None:
        builder.assume(
            f"a link between switches is one cable of {format_bandwidth(bandwidth)}, like a "
            "host's; `uplink` sets it",
            each="link",
        )
    return builder.options.uplink or bandwidth


def _definitions(text: str) -> dict[str, tuple[int, dict[str, str]]]:
    """Return each switch's or block's line and settings."""
    entries: dict[str, tuple[int, dict[str, str]]] = {}
    for number, line in _statements(text):
        with place(f"line {number}"):
            if re.match(r"include\s", line, re.IGNORECASE):
                raise InputError("Include is not followed; join the files into one")
            if not entries and not re.search(_DEFINES + r"|nodes\s*=", line, re.IGNORECASE):
                continue  # A title or a prompt.
            entry = _settings(line)
            name = entry.get("switchname") or entry.get("blockname")
            if name in entries:
                raise InputError(f"{show(name)} was defined on line {entries[name][0]} already")
            if name:
                entries[name] = number, entry
            elif entry.keys().isdisjoint(("blocksizes", "aggregatedblock")):
                raise InputError("the line needs a SwitchName or a BlockName")
    if not entries:
        raise InputError("every SwitchName and BlockName is in a comment")
    return entries


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield lines without comments, joining those that end in a backslash."""
    first, parts = 0, list[str]()
    for number, line in numbered_lines(text + "\n#"):
        line = line.partition("#")[0].rstrip()
        first = first if parts else number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if statement := " ".join(parts).strip():
                yield first, statement
            parts = []


def _settings(line: str) -> dict[str, str]:
    before, *parts = re.split(r"\b(\w++)[ \t]*+=", line)
    if before.strip('"'):
        raise InputError(f"expected Key=value, not {show(before.strip())}")
    entry = {}
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        if key.lower() not in _KNOWN:
            raise InputError(f"unknown key {show(key)}{suggest(key, _KEYS)}")
        if key.lower() in entry:
            raise InputError(f"{key} appears twice")
        if re.search(r"[^,;\s]\s++[^,;\s]", re.sub(r'"[^"]*"|\[[^\[\]]*\]', "_", value)):
            raise InputError(f"expected one value for {key}, not {show(value.strip())}")
        entry[key.lower()] = value.strip(" \t,;\"'").replace("(null)", "")
    return entry
