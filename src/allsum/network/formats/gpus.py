"""What the readers of GPU servers share. The figures are NCCL's, in bytes per second each way."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allsum.errors import InputError
from allsum.network.builder import NetworkBuilder
from allsum.network.documents import show
from allsum.network.model import unreachable

GIGA = 1e9
PCIE_LANE = {2.5: 0.1875e9, 5: 0.375e9, 8: 0.75e9, 16: 1.5e9, 32: 3e9, 64: 6e9}  # By GT/s.
USUAL_PCIE = 16 * PCIE_LANE[8]


class GpuModel(NamedTuple):
    """A GPU: its compute capability, its NVLinks, and its PCIe speed in GT/s."""

    name: str
    sm: int
    nvlinks: int
    transfers: int


MODELS = (
    GpuModel("P100", 60, 4, 8),
    GpuModel("V100", 70, 6, 8),
    GpuModel("A100", 80, 12, 16),
    GpuModel("A800", 80, 8, 16),
    GpuModel("A40", 86, 4, 16),
    GpuModel("A6000", 86, 4, 16),
    GpuModel("3090", 86, 4, 16),
    GpuModel("H100", 90, 18, 32),
    GpuModel("H200", 90, 18, 32),
    GpuModel("H800", 90, 8, 32),
    GpuModel("H20", 90, 18, 32),
    GpuModel("B200", 100, 18, 32),
    GpuModel("GB200", 100, 18, 32),
)


def find_model(name: str) -> GpuModel:
    """Return the GPU in a name such as "h100" or "NVIDIA A100-SXM4-80GB"."""
    words = re.findall(r"[A-Z0-9]+", str(name).upper().replace("RTX", " "))
    for model in MODELS:
        if model.name in words:
            return model
    known = ", ".join(model.name for model in MODELS)
    raise InputError(f"`gpu`: {show(name)} is not one of {known}")


def nvlink_speed(sm: int) -> float:
    """Return the speed of one NVLink."""
    if sm >= 90:
        return 40.1e9 if sm >= 100 else 20.6e9
    return 12e9 if sm == 86 else 18e9 if 60 <= sm < 70 else 20e9


def gigabytes(bytes_per_s: float) -> str:
    """Format a speed in GB/s."""
    return f"{bytes_per_s / GIGA:.4g} GB/s"


def needs_pcie(builder: NetworkBuilder, fabric: str) -> bool:
    """Say whether to add PCIe to a builder that holds only the GPUs' own links so far."""
    if builder.options.pcie or builder.options.machines > 1:
        return True
    arcs = [(link.source, link.target) for link in builder.links]
    arcs += [(link.target, link.source) for link in builder.links if link.duplex]
    if any(unreachable(builder.ranks, arcs)):
        return True
    if arcs:
        builder.assume(f"{fabric} joins all the GPUs, so PCIe is left out; `pcie` adds it")
    return False


def add_switched(builder: NetworkBuilder, speeds: Mapping[int, float]) -> None:
    """Join these GPUs to one NVSwitch."""
    if speeds:
        switch = builder.switch("NVSwitch")
        for gpu, speed in speeds.items():
            builder.link(gpu, switch, speed)


def join_sockets(builder: NetworkBuilder, cpus: Sequence[int], speed: float, why: str) -> None:
    """Link every two NUMA nodes."""
    for index, cpu in enumerate(cpus):
        for other in cpus[:index]:
            builder.link(other, cpu, speed)
            builder.assume(f"every two NUMA nodes are joined at {gigabytes(speed)}, {why}")
