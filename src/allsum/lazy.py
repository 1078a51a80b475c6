"""Names that a package imports on first use, so that a job starts without code it never runs."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def on_first_use(
    package: str, **homes: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. A name's home is "" if it is a subpackage."""
    known = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = importlib.import_module(f"{package}.{homes[name] or name}")
        return known.setdefault(name, getattr(home, name) if homes[name] else home)

    # Tools that walk a module would import a subpackage, and with it torch.
    return get, lambda: sorted(known.keys() | {name for name in homes if homes[name]})
