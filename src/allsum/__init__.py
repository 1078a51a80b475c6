"""All-reduce and its kin at the rate the network allows.

The names here are the public interface. The modules below them may change in any release.
"""

from allsum.errors import Error, InputError, MismatchError, PeerError, TimeoutError
from allsum.network import Network, load_network
from allsum.planning import plan
from allsum.plans import Plan, load_plan, verify
from allsum.runtime.communicator import Communicator
from allsum.runtime.future import Future
from allsum.start import init

__all__ = [
    "Communicator",
    "Error",
    "Future",
    "InputError",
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
