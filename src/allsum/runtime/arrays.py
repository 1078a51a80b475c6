"""Checks the arrays and options of a call, before anything is sent."""

import ast
import functools
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from allsum import _core
from allsum.errors import InputError

Array = NDArray[Any]

LAYOUT_BYTES = 512
whole_number = _core.whole_number


def as_array(call: str, x: Any) -> Array:
    """Return an input as an array, without a copy if it is one."""
    try:
        return np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{call}: the input is not an array: {error}") from None


def parted(call: str, x: Any, size: int) -> Array:
    """Return an input that has one part for each rank."""
    array = x if type(x) is np.ndarray else as_array(call, x)
    if array.shape[:1] != (size,):
        raise InputError(
            f"{call}: the input's first axis must have one entry for each of the {size} ranks, "
            f"but its shape is {array.shape}"
        )
    return array


def output(call: str, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return `out` if it is right for the result, or a new array if it is None."""
    if out is None:
        return np.empty(shape, dtype)
    if not isinstance(out, np.ndarray):
        raise InputError(f"{call}: out must be a NumPy array, not {type(out).__name__}")
    if out.shape != shape or out.dtype != dtype:
        raise InputError(
            f"{call}: out must be {dtype} of shape {shape}, not {out.dtype} of shape {out.shape}"
        )
    return out


def shared_empty(shape: Any, dtype: Any) -> Array:
    """Return a new array that the other ranks of this machine can map."""
    try:
        dtype = np.dtype(dtype)
        shape = np.broadcast_shapes(shape)
    except (TypeError, ValueError) as error:
        raise InputError(f"empty: no array has shape {shape!r} and type {dtype}: {error}") from None
    if dtype.hasobject:
        raise _refuse_objects(dtype)
    size_bytes = math.prod(shape) * dtype.itemsize
    try:
        memory = _core.allocate_shared(min(size_bytes, 2**63))
    except MemoryError:
        raise MemoryError(f"empty: there is no room for {size_bytes:,} bytes") from None
    return np.ndarray(shape, dtype, memory)


def check_output(call: str, out: Any) -> None:
    """Refuse early what the core would, for a call that first exchanges shapes."""
    if not isinstance(out, np.ndarray) or not out.flags.writeable or out.dtype.hasobject:
        raise InputError(f"{call}: out must be a writable NumPy array of plain data")


def check_parts(name: str, parts: Any, size: int, like: list[Array]) -> None:
    """Refuse anything but an array for each rank, all like `like[0]` past their first axis."""
    if not isinstance(parts, list | tuple) or len(parts) != size:
        raise InputError(f"all_to_all: {name} must be a list of {size} arrays, one for each rank")
    dtype, row = like[0].dtype, like[0].shape[1:]
    for rank, part in enumerate(parts):
        if not isinstance(part, np.ndarray) or (part.dtype, part.shape[1:]) != (dtype, row):
            raise InputError(
                f"all_to_all: {name}[{rank}] must be an array of {dtype} that differs from x[0] "
                "only in the length of its first axis"
            )
    if dtype.hasobject:
        raise _refuse_objects(dtype)


def _refuse_objects(dtype: np.dtype[Any]) -> InputError:
    return InputError(f"arrays of {dtype} hold Python objects, which cannot be sent")


@functools.lru_cache(64)
def write_layout(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytearray:
    """Describe an array in LAYOUT_BYTES, for a rank that has to allocate one like it."""
    text = repr((shape, dtype.name if dtype.isbuiltin == 2 else npy.dtype_to_descr(dtype))).encode()
    return bytearray(text if len(text) <= LAYOUT_BYTES else b"None").ljust(LAYOUT_BYTES)


def read_layout(text: bytearray) -> Array:
    """Return a new array as described. Raises `TypeError` if this rank cannot name its type."""
    shape, description = ast.literal_eval(text.decode().strip())
    return np.empty(shape, npy.descr_to_dtype(description))
