"""Everything that depends on torch's version or on its private parts.

Each entry names the versions and the source in PyTorch that it answers to. One more workaround is
in `_allsum_torch`, because it must run during `import torch`, which does not load allsum.
"""

import re

import torch

from allsum.torch.errors import InputError

OLDEST_VERSION = (2, 7)


def require_supported_version() -> None:
    """Refuse torch before 2.7, which frees a Python `Work` that C++ still uses (pytorch#146376)."""
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if version < OLDEST_VERSION:
        raise InputError(
            f"allsum needs torch 2.7 or later, and this is torch {torch.__version__}, on which "
            'DistributedDataParallel would hang. Upgrade torch, or use the backend "gloo".'
        )
