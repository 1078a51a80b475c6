"""Checks a call's values, and lays them out as rows of bytes, before anything is sent."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from allsum.errors import InputError
from allsum.runtime.arrays import Array, as_array

Rows = NDArray[np.uint8]
_LENGTH = np.dtype("<u8")


def arrays_of(call: str, values: object, files: Sequence[int]) -> list[Array]:
    """Return an array for each of `files`, all of one shape and type."""
    if not isinstance(values, Mapping):
        raise InputError(
            f"{call} takes a dict with a value for each of ring.files, not {type(values).__name__}"
        )
    if missing := [file for file in files if file not in values]:
        raise InputError(f"{call}: file {missing[0]} has no value; this rank maps {list(files)}")
    if extra := list(values.keys() - set(files)):
        raise InputError(f"{call}: this rank maps the files {list(files)}, and not {extra[0]!r}")
    arrays = [as_array(f"{call}, file {file}", values[file]) for file in files]
    for file, array in zip(files, arrays, strict=True):
        if array.dtype.hasobject:
            raise InputError(f"{call}: file {file}'s value holds Python objects, not plain data")
        if (array.shape, array.dtype) != (arrays[0].shape, arrays[0].dtype):
            raise InputError(
                f"{call}: values need one shape and type, but file {files[0]}'s is "
                f"{describe(arrays[0].dtype, arrays[0].shape)} and file {file}'s is "
                f"{describe(array.dtype, array.shape)}. map_reduce takes unequal lengths"
            )
    return arrays


def describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    """Return a text that identifies the type and shape."""
    return f"{dtype.descr if dtype.names else dtype} of shape {shape}"


def bytes_of(array: Array, rows: int) -> Rows:
    """Return an array's bytes in `rows` rows: a view, if they are contiguous."""
    flat = np.ascontiguousarray(array).reshape(-1)
    raw = flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)
    return raw.reshape(rows, flat.nbytes // rows)


def canonical_bytes(array: Array, rows: int) -> Rows:
    """Like `bytes_of`, with zeros for padding: equal values must cancel each other exactly."""
    raw, mask = bytes_of(array, rows), _significant(array.dtype)
    return raw if mask.all() else (raw.reshape(-1, len(mask)) & mask).reshape(raw.shape)


def _significant(dtype: np.dtype[Any]) -> Rows:
    """Return 255 for each byte of an element that is part of its value, and 0 for the rest."""
    if dtype.subdtype:
        return np.tile(_significant(dtype.base), math.prod(dtype.shape))
    mask = np.full(dtype.itemsize, 0 if dtype.fields else 255, np.uint8)
    for field, offset, *_ in (dtype.fields or {}).values():
        mask[offset : offset + field.itemsize] |= _significant(field)
    if dtype.char in "gG" and np.finfo(np.longdouble).nmant == 63:  # x87's 80 bits.
        numbers = mask.reshape(-1, np.dtype(np.longdouble).itemsize)
        numbers[:, slice(10, None) if dtype.isnative else slice(-10)] = 0
    return mask


@dataclass(frozen=True, slots=True)
class RaggedValues:
    """Values of unequal length: bytes, or arrays that differ only along their first axis."""

    dtype: np.dtype[Any] | None
    row: tuple[int, ...]
    parts: dict[int, list[tuple[int, Rows]]]  # For each file and target, a length and the bytes.

    @classmethod
    def read(cls, mapped: Mapping[int, object], targets: int) -> "RaggedValues":
        """Check what a user's map returned for each file."""
        kinds: dict[tuple[np.dtype[Any] | None, tuple[int, ...]], str] = {}
        parts: dict[int, list[tuple[int, Rows]]] = {file: [] for file in mapped}
        for file, values in mapped.items():
            if not _is_sequence(values) or len(values) != targets:
                found = f"{len(values)} values" if _is_sequence(values) else type(values).__name__
                raise InputError(
                    f"map_reduce: map({file}) must return a list with a value for each of the "
                    f"{targets} ranks, not {found}"
                )
            for target, value in enumerate(values):
                place = f"map({file})[{target}]"
                array = _as_rows(place, value)
                dtype = array.dtype if isinstance(value, np.ndarray) else None
                kinds.setdefault((dtype, array.shape[1:]), place)
                parts[file].append((len(array), canonical_bytes(array, 1)[0]))
        if len(kinds) > 1:
            told = " and ".join(f"{place} is {cls(*kind, {})}" for kind, place in kinds.items())
            raise InputError(f"map_reduce: values may differ in length only, but {told[:400]}")
        return cls(*next(iter(kinds)), parts)

    def __str__(self) -> str:
        return "bytes" if self.dtype is None else f"rows of {describe(self.dtype, self.row)}"

    @property
    def longest(self) -> int:
        """The bytes that the longest value takes once it is packed."""
        return _LENGTH.itemsize + max(len(raw) for each in self.parts.values() for _, raw in each)

    def pack(self, file: int, value_bytes: int) -> Rows:
        """Return a file's values, each as its length, its bytes, and zeros."""
        rows = np.zeros((len(self.parts[file]), value_bytes), np.uint8)
        for row, (length, raw) in zip(rows, self.parts[file], strict=True):
            row[: _LENGTH.itemsize].view(_LENGTH)[0] = length
            row[_LENGTH.itemsize :][: len(raw)] = raw
        return rows

    def unpack(self, packed: Rows) -> bytes | Array:
        """Return a value as its map returned it."""
        length, raw = int(packed[: _LENGTH.itemsize].view(_LENGTH)[0]), packed[_LENGTH.itemsize :]
        if self.dtype is None:
            return raw[:length].tobytes()
        value = np.empty((length, *self.row), self.dtype)
        bytes_of(value, 1)[0] = raw[: value.nbytes]
        return value


def _is_sequence(values: object) -> TypeGuard[Sequence[object]]:
    return isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim > 0)


def _as_rows(place: str, value: object) -> Array:
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(value), np.uint8)
    if isinstance(value, np.ndarray) and value.ndim and not value.dtype.hasobject:
        return value
    raise InputError(
        f"map_reduce: {place} must be bytes, or an array of plain data with at least one axis, "
        f"not {type(value).__name__}. Encode text and objects first"
    )
