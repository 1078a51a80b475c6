"""An MSCCL program, named `Algo` after its root element.

Each GPU runs thread blocks side by side, and each block runs its steps in order.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

# Each collective as the runtimes spell it: first microsoft/msccl, then the Azure executor and RCCL.
SPELLINGS = {
    "all-reduce": ("allreduce", "allreduce"),
    "all-gather": ("allgather", "allgather"),
    "reduce-scatter": ("reduce_scatter", "reducescatter"),
}


class StepKind(NamedTuple):
    """A type of step. It adds up what it receives and reads, then writes or sends the sum."""

    receives: bool = False
    reads: bool = False
    writes: bool = False
    sends: bool = False


KINDS = {
    "s": StepKind(reads=True, sends=True),
    "r": StepKind(receives=True, writes=True),
    "rcs": StepKind(receives=True, writes=True, sends=True),
    "rrc": StepKind(receives=True, reads=True, writes=True),
    "rrs": StepKind(receives=True, reads=True, sends=True),
    "rrcs": StepKind(receives=True, reads=True, writes=True, sends=True),
    "cpy": StepKind(reads=True, writes=True),
    "re": StepKind(reads=True, writes=True),  # Also adds what the target held.
    "nop": StepKind(),
}

# A buffer ("i" input, "o" output or "s" scratch) and an offset in chunks.
Address = tuple[str, int]
# A block of the same GPU, and a step of that block.
StepId = tuple[int, int]


@dataclass(slots=True)
class Step:
    """Handles `count` chunks once the step `after` is done. Only one that `signals` is awaited."""

    kind: str
    source: Address
    target: Address
    count: int
    after: StepId | None = None
    signals: bool = False


@dataclass(slots=True)
class ThreadBlock:
    """A thread block. `send` and `recv` are its peers, or -1."""

    send: int
    recv: int
    channel: int
    steps: list[Step] = field(default_factory=list)


@dataclass(slots=True)
class Gpu:
    """`sizes` holds the chunks in each buffer."""

    sizes: dict[str, int]
    blocks: list[ThreadBlock]


@dataclass(slots=True)
class Algo:
    """`spelling` is the collective as the file has it. What a file leaves out is None."""

    name: str
    protocol: str
    spelling: str
    chunks: int
    channels: int
    in_place: bool
    out_of_place: bool | None
    min_bytes: int | None
    max_bytes: int | None
    gpus: list[Gpu]

    @property
    def collective(self) -> str:
        """Our name for the collective."""
        return next(name for name, spellings in SPELLINGS.items() if self.spelling in spellings)

    @property
    def most_blocks(self) -> int:
        """The blocks on the GPU that has most."""
        return max(len(gpu.blocks) for gpu in self.gpus)

    @property
    def most_steps(self) -> int:
        """The steps of the longest block."""
        return max((len(block.steps) for gpu in self.gpus for block in gpu.blocks), default=0)

    def buffer_chunks(self, buffer: str) -> int:
        """Return the chunks in the input ("i") or output ("o") that the caller passes."""
        part = (self.collective, buffer) in (("all-gather", "i"), ("reduce-scatter", "o"))
        return self.chunks // len(self.gpus) if part else self.chunks


def locate(gpu: int, block: int, step: int | None = None) -> str:
    """Name a block or a step as the file does."""
    return f"gpu {gpu}, tb {block}" + ("" if step is None else f", step {step}")
