"""Checks MSCCL XML by itself, with no plan and no GPU."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from allsum.errors import InputError
from allsum.network.documents import FilePath, decode, place, read_bytes
from allsum.plans.msccl import rules
from allsum.plans.msccl.algo import Algo
from allsum.plans.msccl.interpreter import interpret
from allsum.plans.msccl.xml_format import foreign_forms, read_xml

MAX_PROBLEMS = 10
MAX_EVENTS = 2**21


@dataclass(frozen=True, slots=True)
class Check:
    """`problems` hold for every runtime. `obstacles` says, by runtime, why it would not run it."""

    program: Algo
    problems: tuple[str, ...]
    obstacles: Mapping[str, tuple[str, ...]]

    @property
    def runtimes(self) -> list[str]:
        """The runtimes whose limits and spelling the file keeps to."""
        return [runtime for runtime, reasons in self.obstacles.items() if not reasons]

    @property
    def versions(self) -> dict[str, str]:
        """For each of `runtimes`, the releases that load the file."""
        return {runtime: rules.VERSIONS[runtime] for runtime in self.runtimes}

    @property
    def valid(self) -> bool:
        """Whether the program is right, and some runtime would run it."""
        return not self.problems and bool(self.runtimes)

    def to_dict(self) -> dict[str, Any]:
        """Return the findings as JSON can hold them."""
        program = self.program
        return {
            "valid": self.valid,
            "collective": program.collective,
            "ranks": len(program.gpus),
            "chunks": program.chunks,
            "blocks": program.most_blocks,
            "steps": program.most_steps,
            "channels": program.channels,
            "runtimes": self.runtimes,
            "versions": self.versions,
            "obstacles": {name: list(found) for name, found in self.obstacles.items() if found},
            "problems": list(self.problems),
        }


def check(path: FilePath) -> Check:
    """Check a file's results, deadlock, races and limits. `InputError` if it cannot be read."""
    with place(path):
        data = read_bytes(path)
        # Decoding drops a byte-order mark, at which the runtimes would stop.
        return check_text("\ufeff" * (data[:1] > b"\x7f") + decode(data))


def check_text(text: str) -> Check:
    """Check the text of a file."""
    program = read_xml(text.removeprefix("\ufeff"))
    obstacles = {name: tuple(rules.obstacles(program, name)) for name in rules.RUNTIMES}
    problems = tuple(islice(chain(foreign_forms(text), rules.faults(program)), MAX_PROBLEMS))
    return Check(program, problems or tuple(islice(_run(program), MAX_PROBLEMS)), obstacles)


def _run(program: Algo) -> Iterator[str]:
    steps = (step for gpu in program.gpus for block in gpu.blocks for step in block.steps)
    events = sum(1 if step.kind == "nop" else step.count for step in steps)
    # A sum takes a bit for each GPU.
    cells = program.chunks * len(program.gpus) * (1 + len(program.gpus) // 2048)
    if max(events, cells) > MAX_EVENTS:
        raise InputError(f"the program is too large to check: the limit is {MAX_EVENTS:,} chunks")
    if program.in_place:
        yield from (f"in place: {problem}" for problem in interpret(program, True))
    if program.out_of_place or not program.in_place:
        yield from (f"out of place: {problem}" for problem in interpret(program, False))
