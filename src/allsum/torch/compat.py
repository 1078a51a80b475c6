"""Everything that depends on torch's version or on its private parts.

Each entry names the versions and the source in PyTorch that it answers to. One more workaround is
in `_allsum_torch`, because it must run during `import torch`, which does not load allsum.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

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


# The name under which FullyShardedDataParallel holds its module (fsdp/_common_utils.py, 2.13).
FSDP_CHILD = "_fsdp_wrapped_module"


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Both FSDPs mark their modules (fsdp/_dynamo_utils.py and _fully_shard.py, 2.13)."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_shard(tensor: Tensor) -> bool:
    """Recognise a DTensor, or a parameter that FSDP has flattened (fsdp/_flat_param.py, 2.13)."""
    return hasattr(tensor, "device_mesh") or hasattr(tensor, "_fsdp_flattened")


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Return whether a `GradScaler` has met the optimiser in this step (grad_scaler.py, 2.13)."""
    return id(optimizer) in getattr(scaler, "_per_optimizer_states", ())


# torch dispatches a C++ backend's calls as operators, whose Meta kernels move nothing. The methods
# of a Python process group replace that dispatch (PyProcessGroup.hpp, 2.13), so we do as it would.
count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_dry_run(tensors: Iterable[Tensor]) -> bool:
    """Return whether a call is on meta or fake tensors, or is made under `FakeTensorMode`."""
    keys = torch._C._TorchDispatchModeKey
    if count_dispatch_modes():
        if torch._C._get_dispatch_mode(keys.PROXY):
            raise InputError(
                "make_fx cannot record this call, so the graph would leave it out. "
                "Use torch.distributed._functional_collectives, or torch.compile."
            )
        if torch._C._get_dispatch_mode(keys.FAKE):
            return True
    return any(each.is_meta or (type(each) is not Tensor and is_fake(each)) for each in tensors)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Return whether it is one of autograd's all-zero tensors, which have no memory (2.13)."""
    return bool(tensor._is_zerotensor())
