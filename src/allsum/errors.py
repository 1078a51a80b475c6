"""The errors that allsum raises."""

import builtins
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that allsum raises."""


class InputError(Error, ValueError):
    """An argument, setting or file is wrong. Nothing was sent, so the group still works."""


class MismatchError(Error):
    """Ranks made different calls. The message shows each side's."""


class _BlamingError(Error):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(set(ranks))


class PeerError(_BlamingError):
    """A rank died or gave up, or a link was lost. `ranks` is that rank, or the link's two ends."""


class LeftEarlyError(PeerError, MismatchError):
    """A rank left while others had steps to go. They cannot tell if it failed or had fewer."""


class ResourceError(PeerError):
    """This rank ran out of memory or file descriptors. The others raise `PeerError` naming it."""


class TimeoutError(_BlamingError, builtins.TimeoutError):
    """A call or start-up ran out of time. `ranks` holds those that everyone was waiting for."""

    def __reduce__(self) -> tuple[type["TimeoutError"], tuple[str, list[int]]]:
        return type(self), (str(self), self.ranks)
