"""The sections of `benchmarks/run.py`. Each yields lines of Markdown, and perhaps a plot."""

from . import checks, ddp, irregular, machine, memory, networks, startup, torch_calls

SECTIONS = {
    "networks": networks.all_reduce,
    "collectives": networks.other_collectives,
    "irregular": irregular.all_reduce,
    "tcp": networks.unshaped,
    "machine": machine.all_reduce,
    "memory": memory.floor,
    "crowded": machine.crowded,
    "many": machine.many,
    "machine-collectives": machine.other_collectives,
    "torch": torch_calls.all_reduce,
    "ddp": ddp.training,
    "startup": startup.local_ranks,
    "programs": startup.whole_programs,
    "checks": checks.cost,
}
