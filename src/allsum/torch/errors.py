"""allsum's errors as torch's users catch them: each is also a `DistBackendError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed import DistBackendError

from allsum import errors

# A subclass of each of allsum's errors, under the same name, by which pickle finds it here.
_SUBCLASSES: dict[type, Any] = {
    kind: type(name, (kind, DistBackendError), {"__module__": __name__, "__doc__": kind.__doc__})
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.Error)
}
globals().update({kind.__name__: kind for kind in _SUBCLASSES.values()})

InputError: type[errors.InputError] = _SUBCLASSES[errors.InputError]
MismatchError: type[errors.MismatchError] = _SUBCLASSES[errors.MismatchError]
TimeoutError: type[errors.TimeoutError] = _SUBCLASSES[errors.TimeoutError]


def translate(error: errors.Error) -> errors.Error:
    """Return the same error as a `DistBackendError`.

    Raise it from `error.__context__`. From None, it would hide an exception that the program was
    handling, which is often the reason for the failure.
    """
    if type(error) in _SUBCLASSES.values():
        return error
    kind = next(_SUBCLASSES[base] for base in type(error).__mro__ if base in _SUBCLASSES)
    translated: errors.Error = kind(str(error))
    vars(translated).update(vars(error))
    return translated


@contextmanager
def translated_errors() -> Iterator[None]:
    """Apply `translate` to a block. Where a microsecond matters, use `try` instead."""
    try:
        yield
    except errors.Error as error:
        raise translate(error) from error.__context__
