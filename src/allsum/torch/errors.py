"""allsum's errors as torch's users catch them: each is also a `DistBackendError`."""

from typing import TYPE_CHECKING

from allsum import errors

if TYPE_CHECKING:
    DistBackendError = RuntimeError
else:
    from torch.distributed import DistBackendError

_NUMPY_ADVICE = "This communicator is closed"
_ADVICE = "This process group is closed; destroy it and create a new one to go on."


class Error(errors.Error, DistBackendError):
    """The base of every error that the backend raises."""


class InputError(Error, errors.InputError):
    """An argument or setting is wrong. Nothing was sent, so the group still works."""


class MismatchError(Error, errors.MismatchError):
    """Ranks made different calls."""


class PeerError(errors.PeerError, Error):
    """A rank died or gave up, or a link was lost."""


class LeftEarlyError(errors.LeftEarlyError, PeerError, MismatchError):
    """A rank left while others had steps to go."""


class TimeoutError(errors.TimeoutError, Error):
    """A call or start-up ran out of time."""


def translate(error: errors.Error) -> Error:
    """Return the same error as one of these classes."""
    if isinstance(error, Error):
        return error
    cause, advised, _ = str(error).partition(_NUMPY_ADVICE)
    message = cause + _ADVICE if advised else cause
    if isinstance(error, errors.LeftEarlyError):
        return LeftEarlyError(message, error.ranks)
    if isinstance(error, errors.PeerError):
        return PeerError(message, error.ranks)
    if isinstance(error, errors.TimeoutError):
        return TimeoutError(message, error.ranks)
    if isinstance(error, errors.MismatchError):
        return MismatchError(message)
    return InputError(message) if isinstance(error, errors.InputError) else Error(message)
