"""Pictures in notebooks, for values whose packages lie below the drawing code."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayable:
    """A value that a notebook shows as a picture. `allsum/__init__.py` supplies `_to_svg`."""

    _to_svg: ClassVar[Callable[[Any], str]]

    def _repr_svg_(self) -> str:
        return Displayable._to_svg(self)
