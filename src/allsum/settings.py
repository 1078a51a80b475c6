"""allsum's own environment variables. They are read here, once for each `init()`."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allsum.errors import InputError


@dataclass(frozen=True, slots=True)
class Settings:
    """An empty variable counts as unset."""

    network: str | Mapping[str, Any] | None = None
    plan: str | None = None
    algorithm: str = "trees"
    token: bytes = b""
    interfaces: tuple[str, ...] = ()
    keep_bbr: bool = False

    @classmethod
    def read(cls) -> "Settings":
        def get(name: str) -> str:
            return os.environ.get(f"ALLSUM_{name}", "").strip()

        return cls(
            network=_network(get("NETWORK")),
            plan=get("PLAN") or None,
            algorithm=get("ALGORITHM").lower() or "trees",
            token=os.fsencode(get("TOKEN")),
            interfaces=tuple(get("INTERFACES").replace(",", " ").split()),
            keep_bbr=get("KEEP_BBR").lower() not in ("", "0", "false", "no", "off"),
        )


def _network(text: str) -> str | Mapping[str, Any] | None:
    if not text.startswith("{"):
        return text or None
    try:
        document: Mapping[str, Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"ALLSUM_NETWORK is not valid JSON: {error}") from None
    return document
