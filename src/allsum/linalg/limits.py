"""Refuses a file that declares more than this machine can hold, before reading on."""

from allsum.errors import InputError

# About what the solver's own vectors take.
_BYTES_PER_ROW, _BYTES_PER_COLUMN = 32, 80


def check_size(shape: tuple[int, ...], reading_bytes: int) -> None:
    """Raise unless reading, and then solving a system of this shape, fits in memory."""
    import psutil

    rows, columns, *_ = (*shape, 0, 0)
    needed = reading_bytes + _BYTES_PER_ROW * rows + _BYTES_PER_COLUMN * columns
    if needed > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"what the file declares needs about {needed / 2**30:.3g} GiB of memory, and this "
            f"machine has {memory / 2**30:.3g} GiB"
        )
