"""Keeps measurements on disk, keyed by the NICs and paths. A lost entry is measured again."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from allsum.errors import InputError
from allsum.network.documents import write_text
from allsum.runtime.discovery.segments import Reachability, SwitchTree

_VERSION = 2
_KEPT = 64
_MAX_BYTES = 64 << 20
# Round trips that differ by more than this factor and this time belong to another network.
_TRIP_FACTOR, _TRIP_SLACK_S = 1.5, 2e-3

_log = logging.getLogger("allsum")


class Cache:
    """The entry for one set of NICs and paths. `names` say which device each NIC is."""

    def __init__(self, folder: Path, names: Sequence[object], reach: Reachability) -> None:
        seen = _digest([_VERSION, names, sorted(reach.trips)])
        self.path = folder / f"network-{seen[:32]}.json"
        nics = range(len(names))
        self._trips = [reach.typical_trip([nic], nics) for nic in nics]

    def load(self) -> list[SwitchTree] | None:
        """Return the segments, unless the entry is missing, damaged or at odds with the latency."""
        try:
            with self.path.open("rb") as file:
                entry = json.loads(file.read(_MAX_BYTES))
            if entry["digest"] != _digest([self.path.name, entry["trips"], entry["segments"]]):
                raise ValueError
            for pair in zip(entry["trips"], self._trips, strict=True):
                if max(pair) > _TRIP_FACTOR * min(pair) + _TRIP_SLACK_S:
                    _log.info("the latencies have changed since %s was written", self.path)
                    return None
            return [_node(segment) for segment in entry["segments"]]
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            _log.info("%s is damaged, and will be replaced", self.path)
            return None

    def save(self, trees: Sequence[SwitchTree]) -> None:
        segments = [asdict(root) for root in trees]
        digest = _digest([self.path.name, self._trips, segments])
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            entry = {"digest": digest, "trips": self._trips, "segments": segments}
            write_text(self.path, json.dumps(entry))
        except (OSError, InputError) as error:
            return _log.info("the measurements cannot be cached: %s", error)
        with contextlib.suppress(OSError):
            entries = self.path.parent.glob(f"network-{'[0-9a-f]' * 32}.json")
            for old in sorted(entries, key=lambda path: path.stat().st_mtime)[:-_KEPT]:
                old.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _node(entry: dict[str, Any]) -> SwitchTree:
    node = SwitchTree(**entry)
    node.children = [_node(child) for child in entry["children"]]
    return node
