"""What a server imports before it forks ranks, so that no job pays for allsum's lazy imports."""

from pathlib import Path

import allsum

_FOLDERS = ("network", "plans", "planning", "runtime", "coded", "linalg", "shuffle")
_LIBRARIES = ("numpy.random", "scipy.optimize", "scipy.sparse.csgraph", "highspy", "psutil")


def modules():
    package = Path(allsum.__file__).parent
    files = (file for folder in _FOLDERS for file in sorted(package.glob(f"{folder}/[!_]*.py")))
    return [*_LIBRARIES, *(f"allsum.{file.parent.name}.{file.stem}" for file in files)]
