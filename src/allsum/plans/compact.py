"""The compact form of a large plan's routes and trees: arrays, deflated, in base64.

Rates are little-endian doubles. Whole numbers are little-endian 32-bit differences, each from the
number before it, which makes regular plans shrink to almost nothing.
"""

import base64
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allsum.errors import InputError
from allsum.network.documents import fields, place
from allsum.network.graph import Floats, Route
from allsum.plans.forest import Edges, Forest, Runs
from allsum.plans.routes import flatten

MAX_ARRAY_BYTES = 2**27
_LIMIT = f"the limit of {MAX_ARRAY_BYTES >> 20} MiB"


def pack_routes(routes: Sequence[Route]) -> dict[str, str]:
    """Return the value of "routes"."""
    lengths, nodes = flatten(routes)
    return {"lengths": _pack_numbers(lengths), "nodes": _pack_numbers(nodes)}


def unpack_routes(value: object) -> tuple[Route, ...]:
    """Undo `pack_routes`."""
    lengths, nodes = _columns(value, ("lengths", "nodes"))
    if lengths.min(initial=2) < 2 or lengths.sum(dtype=np.int64) != len(nodes):
        raise InputError("the lengths do not divide the nodes into routes of two or more")
    flat, offsets = nodes.tolist(), itertools.accumulate(lengths.tolist(), initial=0)
    return tuple(tuple(flat[start:stop]) for start, stop in itertools.pairwise(offsets))


def pack_forest(forest: Forest) -> dict[str, Any]:
    """Return the value of "trees" for a plan of trees."""
    return {"rates": _pack(forest.rates.astype("<f8")), "roots": _pack_numbers(forest.roots)} | {
        phase: {key: _pack_numbers(column) for key, column in runs._asdict().items()}
        for phase, runs in forest.phases.items()
    }


def unpack_forest(value: object, rank_count: int) -> Forest:
    """Undo `pack_forest`."""
    entry = fields(value, ("rates", "roots", "reduce", "broadcast"), ("rates", "roots"))
    phases: list[Runs | None] = []
    for phase in ("reduce", "broadcast"):
        with place(phase):
            columns = _same_length(_columns(entry[phase], Runs._fields)) if phase in entry else None
            phases.append(Runs(*columns) if columns else None)
    return Forest(rank_count, *_rated(entry, "roots"), *phases)


def pack_paths(rates: Sequence[float], routes: Sequence[int]) -> dict[str, Any]:
    """Return the value of "trees" for a plan of paths."""
    return {"rates": _pack(np.array(rates, "<f8")), "routes": _pack_numbers(np.array(routes))}


def unpack_paths(value: object) -> tuple[Floats, Edges]:
    """Undo `pack_paths`."""
    return _rated(fields(value, ("rates", "routes"), ("rates", "routes")), "routes")


def _rated(entry: dict[str, Any], key: str) -> tuple[Floats, Edges]:
    rates, numbers = _unpack(entry, "rates", "<f8").astype(np.float64), _numbers(entry, key)
    _same_length([rates, numbers])
    return rates, numbers


def _columns(value: object, keys: Sequence[str]) -> list[Edges]:
    entry = fields(value, keys, keys)
    return [_numbers(entry, key) for key in keys]


def _same_length(columns: list[NDArray[Any]]) -> list[NDArray[Any]]:
    if len(set(map(len, columns))) > 1:
        raise InputError(f"the arrays must be equally long, not {list(map(len, columns))}")
    return columns


def _pack_numbers(numbers: NDArray[Any]) -> str:
    return _pack(np.diff(numbers.astype(np.int32), prepend=np.int32(0)).astype("<i4"))


def _numbers(entry: dict[str, Any], key: str) -> Edges:
    return np.cumsum(_unpack(entry, key, "<i4"), dtype=np.int32)


def _pack(array: NDArray[Any]) -> str:
    if array.nbytes > MAX_ARRAY_BYTES:
        raise InputError(f"the plan is too large to save: an array is over {_LIMIT}")
    return base64.b64encode(zlib.compress(array.tobytes(), 3)).decode()


def _unpack(entry: dict[str, Any], key: str, dtype: str) -> NDArray[Any]:
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(base64.b64decode(entry[key]), MAX_ARRAY_BYTES + 1)
        if inflater.eof:
            return np.frombuffer(data, dtype)
    except (TypeError, ValueError, zlib.error):
        data = b""
    cause = f"is over {_LIMIT}" if len(data) > MAX_ARRAY_BYTES else "is damaged; plan again"
    raise InputError(f"the array {key!r} {cause}")
