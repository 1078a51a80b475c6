"""Telling a file's format from its content. Each format's module has `recognises` and `read`."""

import re
from importlib import import_module

from allsum.errors import InputError
from allsum.network.documents import decode, plain_lines, show
from allsum.network.draft import Draft
from allsum.network.options import Options

MAX_TEXT_BYTES = 64 * 2**20  # For every format but JSON, whose parser needs far less memory.

# In the order of trial: the looser a format, the later. Modules load only when they are tried.
_FORMATS = {
    "own_json": "allsum's JSON",
    "graphml": "GraphML",
    "nccl": "NCCL or RCCL XML",
    "astra_sim": "ASTRA-sim YAML",
    "own_yaml": "allsum's YAML",
    "gml": "GML",
    "slurm": "Slurm's topology.conf",
    "ibnetdiscover": "ibnetdiscover",
    "nvidia_smi": "nvidia-smi topo -m",
    "simai": "SimAI text",
    "bandwidth_csv": "a CSV of bandwidths",
}
_SPECIFIC_OPTIONS = {
    "gpu": ("nccl", "nvidia_smi"),
    "nvswitch": ("nccl", "nvidia_smi"),
    "pcie": ("nccl", "nvidia_smi"),
    "uplink": ("slurm",),
    "host_limit": ("bandwidth_csv",),
}
# What a paste picks up: colours and underlining, code fences, and marks of zero width.
_DEBRIS = re.compile(r"(?:\x1b|\^\[|\u241b)\[[0-9;?]{0,20}[A-Za-z]|^```\w*$|[\ufeff\u200b]", re.M)


def read(data: bytes, draft: Draft) -> None:
    """Fill an empty draft from a file's bytes."""
    text = plain_lines(_decode(data, draft))
    if len(data) <= MAX_TEXT_BYTES and not text.startswith("{"):
        text = _DEBRIS.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    if not text.strip():
        raise InputError("the file is empty")
    for name in _FORMATS:
        module = import_module(f"{__name__}.{name}")
        if module.recognises(text):
            check_options(draft.options, name)
            module.read(text, draft)
            return
        if len(data) > MAX_TEXT_BYTES:
            raise InputError(f"only JSON may be over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    start = show(text.lstrip()[:80].partition("\n")[0])
    known = "; ".join(_FORMATS.values())
    raise InputError(f"the file, which starts with {start}, is in no known format ({known})")


def check_options(options: Options, name: str = "") -> None:
    """Refuse an option that would have no effect on this format."""
    for option, names in _SPECIFIC_OPTIONS.items():
        value = getattr(options, option)
        if value is not None and value is not False and name not in names:
            formats = " and ".join(_FORMATS[each] for each in names)
            raise InputError(f"--{option.replace('_', '-')} applies only to {formats}")


def _decode(data: bytes, draft: Draft) -> str:
    try:
        return decode(data)
    except InputError:
        if b"\0" in data:
            raise InputError("this is not text; save a spreadsheet as CSV, or unpack it") from None
    draft.assume("the file is not UTF-8, so it is read as Windows-1252")
    return data.decode("cp1252", errors="replace")
