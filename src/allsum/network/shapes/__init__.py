"""Networks named by a shape, such as `ring:8` or `sites:2x3@1Gbit/s,uplink=100Mbit/s`."""

from collections.abc import Callable
from typing import NamedTuple

from allsum.errors import InputError
from allsum.network.builder import NetworkBuilder
from allsum.network.shapes import layouts
from allsum.network.shapes.assembly import ShapeLayout, assemble
from allsum.network.shapes.syntax import parse_shape, shape_name

_COMMON = ("latency", "uneven", "seed", "gpus", "inner", "inner-latency")
_SWITCHED = (*_COMMON, "ports")
_TIERED = (*_SWITCHED, "uplink", "uplink-latency", "oversubscription")


class _Shape(NamedTuple):
    """`dimensions` lists how many numbers the size may have; None allows any."""

    lay_out: Callable[..., ShapeLayout]
    size: str
    dimensions: tuple[int, ...] | None = (1,)
    options: tuple[str, ...] = _COMMON


def _sized_in_gpus(options: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(option for option in options if option != "gpus")


_SHAPES = {
    "complete": _Shape(layouts.complete, "4"),
    "ring": _Shape(layouts.torus, "8"),
    "cycle": _Shape(layouts.cycle, "8"),
    "line": _Shape(layouts.line, "4"),
    "hypercube": _Shape(layouts.hypercube, "3"),
    "torus": _Shape(layouts.torus, "4x4", None),
    "star": _Shape(layouts.star, "8", (1,), _SWITCHED),
    "rails": _Shape(layouts.rails, "4x2", (2,), _SWITCHED),
    "sites": _Shape(layouts.sites, "2x3", (2,), _TIERED),
    "servers": _Shape(layouts.servers, "4x8", (2,), _sized_in_gpus(_SWITCHED)),
    "fat-tree": _Shape(layouts.fat_tree, "4x8", (2, 3), (*_TIERED, "spines")),
    "rail-optimised": _Shape(
        layouts.rail_optimised, "4x8", (2,), (*_sized_in_gpus(_TIERED), "spines")
    ),
    "dragonfly": _Shape(layouts.dragonfly, "5x4x2", (3,), _TIERED),
}
_SPELLINGS = {"rail-optimized": "rail-optimised", "fattree": "fat-tree"}
EXAMPLES = ", ".join(f"{name}:{shape.size}" for name, shape in _SHAPES.items())


def is_shape(text: str) -> bool:
    """Say whether `text` begins with the name of a shape."""
    name = shape_name(text)
    return name in _SHAPES or name in _SPELLINGS


def build_shape(text: str, builder: NetworkBuilder) -> None:
    """Fill an empty builder with the shape that `text` names."""
    name, default = shape_name(text), builder.options.bandwidth
    shape = _SHAPES[_SPELLINGS.get(name, name)]
    sides, options = parse_shape(text, shape.size, shape.dimensions, shape.options, default)
    if options.uplink and options.oversubscription:
        raise InputError("give uplink or oversubscription, not both: each sets the other")
    if options.inner_latency and not options.inner:
        raise InputError("inner-latency needs a fabric inside the server, such as inner=150GB/s")
    assemble(shape.lay_out(options, *sides), options, builder)
