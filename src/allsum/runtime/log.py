"""What ALLSUM_LOG shows."""

import logging

from allsum.network import Link, Network, format_bandwidth, format_duration
from allsum.runtime.job import JobState

_LISTED_LINKS = 256

_log = logging.getLogger("allsum")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "allsum: " + super().format(record).removeprefix("allsum: ")


def show_log(level: int | None) -> None:
    """Print our records from this level up. With none, the program's own logging decides."""
    if level is None:
        return
    _log.setLevel(level)
    if not _log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        _log.addHandler(handler)
        _log.propagate = False


def log_links(job: JobState) -> None:
    """Log, on rank 0, the network that the job's calls will be planned on."""
    if job.rank or not _log.isEnabledFor(logging.INFO):
        return
    network, machines = job.paths.network, len(job.paths.ranks_on)
    origin = "given" if job.network_given else "measured"
    if machines == 1:
        return _log.info("%d ranks share one machine's memory", len(network.ranks))
    _log.info("%d ranks on %d machines; links as %s:", len(network.ranks), machines, origin)
    for link in network.links[:_LISTED_LINKS]:
        _log.info("  %s", describe_link(network, link))
    if len(network.links) > _LISTED_LINKS:
        _log.info("  and %d more", len(network.links) - _LISTED_LINKS)


def describe_link(network: Network, link: Link) -> str:
    """Return a line such as "rank0 (eth0) <-> switch0: 1 Gbit/s, 20 us"."""
    ends = zip((link.source, link.target), link.interfaces, strict=True)
    names = [network.names[node] + (f" ({device})" if device else "") for node, device in ends]
    figures = [format_bandwidth(link.bandwidth)]
    figures += [format_duration(link.latency)] if link.latency else []
    figures += [f"{link.streams} streams"] if link.streams > 1 else []
    return f"{(' <-> ' if link.duplex else ' -> ').join(names)}: {', '.join(figures)}"
