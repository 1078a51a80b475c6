"""allsum for PyTorch. Nothing else in the package imports torch.

`import torch` registers the backend by itself. Importing this does so where autoloading is off.
"""

import _allsum_torch
from allsum.torch.shuffle import ShuffleExchange

__all__ = ["ShuffleExchange"]

_allsum_torch.register()
