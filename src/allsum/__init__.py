"""All-reduce and its kin at the rate the network allows."""

from allsum.errors import Error, InputError, MismatchError, PeerError, TimeoutError

__all__ = ["Error", "InputError", "MismatchError", "PeerError", "TimeoutError"]
