"""Networks named by a shape, such as `ring:8` or `torus:4x4@100Mbit/s`."""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from allsum.errors import InputError
from allsum.network.model import MAX_NODES, Link, Network, check_size
from allsum.network.units import parse_bandwidth

DEFAULT_BANDWIDTH = 125e6


@dataclass(frozen=True, slots=True)
class _Wiring:
    ranks: int
    pairs: Iterable[tuple[int, int]]
    switches: int = 0
    duplex: bool = True


def _complete(count: int) -> _Wiring:
    check_size(count, count * (count - 1) // 2)
    return _Wiring(count, itertools.combinations(range(count), 2))


def _cycle(count: int) -> _Wiring:
    pairs = ((rank, (rank + 1) % count) for rank in range(count) if count > 1)
    return _Wiring(count, pairs, duplex=False)


def _line(count: int) -> _Wiring:
    return _Wiring(count, itertools.pairwise(range(count)))


def _star(count: int) -> _Wiring:
    return _Wiring(count, ((rank, count) for rank in range(count)), switches=1)


def _torus(*sides: int) -> _Wiring:
    count = math.prod(sides)
    check_size(count, 0)
    pairs = []
    stride = count
    for side in sides:
        stride //= side
        for rank in range(count):
            position = rank // stride % side
            if position + 1 < side:
                pairs.append((rank, rank + stride))
            elif side > 2:
                pairs.append((rank, rank - position * stride))
    return _Wiring(count, pairs)


def _hypercube(dimensions: int) -> _Wiring:
    check_size(2 ** min(dimensions, MAX_NODES.bit_length()), 0)
    return _torus(*[2] * dimensions)


# Each shape's builder, and an example that also shows whether it takes several numbers.
_SHAPES: dict[str, tuple[Callable[..., _Wiring], str]] = {
    "complete": (_complete, "complete:4"),
    "ring": (_torus, "ring:8"),
    "cycle": (_cycle, "cycle:8"),
    "line": (_line, "line:4"),
    "hypercube": (_hypercube, "hypercube:3"),
    "torus": (_torus, "torus:4x4"),
    "star": (_star, "star:8"),
}
EXAMPLES = ", ".join(example for _, example in _SHAPES.values())


def is_shape(text: str) -> bool:
    """Say whether `text` begins with the name of a shape."""
    return re.split("[:@]", text)[0].strip().lower() in _SHAPES


def build_shape(text: str, bandwidth: float | None = None) -> Network:
    """Build the shape that `text` names. `bandwidth` applies where it has no `@` part."""
    shape, at, speed = text.partition("@")
    name, _, size = shape.lower().partition(":")
    build, example = _SHAPES[name.strip()]
    parts = [part.strip() for part in re.split("[x\N{MULTIPLICATION SIGN}]", size)]
    if not all(map(str.isdecimal, parts)) or (len(parts) > 1 and "x" not in example.split(":")[1]):
        raise InputError(f"write this shape like {example} or {example}@100Mbit/s")
    sides = [int(part) if len(part) < 20 else MAX_NODES + 1 for part in parts]
    if min(sides) < 1:
        raise InputError("a shape's size must be at least 1")
    bytes_per_s = parse_bandwidth(speed) if at else bandwidth or DEFAULT_BANDWIDTH
    wiring = build(*sides)
    check_size(wiring.ranks + wiring.switches, 0)
    return Network(
        ranks=tuple(f"r{rank}" for rank in range(wiring.ranks)),
        links=tuple(Link(a, b, bytes_per_s, duplex=wiring.duplex) for a, b in wiring.pairs),
        switches=tuple(f"s{switch}" for switch in range(wiring.switches)),
    )
