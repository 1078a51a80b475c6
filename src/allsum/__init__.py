"""All-reduce and its kin at the rate the network allows.

The names here are the public interface. The modules below them may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from allsum.errors import Error, InputError, MismatchError, PeerError, TimeoutError
from allsum.network import Network, load_network
from allsum.planning import plan
from allsum.plans import Plan, load_plan, verify
from allsum.runtime.communicator import Communicator
from allsum.runtime.future import Future
from allsum.runtime.meter import LinkStats
from allsum.start import init

__all__ = [
    "Communicator",
    "Error",
    "Future",
    "InputError",
    "LinkStats",
    "MismatchError",
    "Network",
    "PeerError",
    "Plan",
    "TimeoutError",
    "init",
    "load_network",
    "load_plan",
    "plan",
    "verify",
]

# Imported on first use, as they need torch or SciPy, or serve few programs.
_LAZY = ("coded", "linalg", "shuffle", "torch")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
