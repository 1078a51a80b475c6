"""The options that supply what a topology file leaves out."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LoadOptions:
    """The checked keywords of `load_network`. Speeds are in bytes per second."""

    bandwidth: float | None = None
    unit: str = ""  # That in which `bandwidth` was written.
    machines: int = 1
    nic: float | None = None
    gpu: str | None = None
    nvswitch: int | None = None
    pcie: bool = False
    uplink: float | None = None
    host_limit: float | None = None
